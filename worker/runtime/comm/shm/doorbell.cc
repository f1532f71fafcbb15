#include "worker/runtime/comm/shm/doorbell.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>

namespace ddp::runtime {
namespace {

// A yield can cost a whole time slice, so the spin outlasts a peer that is only adding its slice.
constexpr auto kSpinTime = std::chrono::microseconds(100);
// Waking a sleeping core takes tens of microseconds, more in a virtual machine.
constexpr auto kYieldTime = std::chrono::microseconds(1000);

}  // namespace

void Doorbell::Ring() {
  ++rings_;
  if (sleepers_ > 0) syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Doorbell::AwaitRingAfter(uint32_t seen, bool may_spin) {
  const auto start = std::chrono::steady_clock::now();
  while (rings_ == seen) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kYieldTime) {
      ++sleepers_;
      syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, nullptr, nullptr, 0);
      --sleepers_;
    } else if (!may_spin || waited > kSpinTime) {
      sched_yield();
    }
  }
}

}  // namespace ddp::runtime
