#pragma once

#include <atomic>
#include <cstdint>

namespace ddp::runtime {

// Wakes threads, or processes if it lies in shared memory. All-zero bytes are a valid Doorbell.
class alignas(64) Doorbell {
 public:
  // Call it after making the change that a waiter tests for.
  void Ring();

  // Spins while a wait is likely to be short, then offers the core to others, then sleeps.
  // A waiter that shares its core with a ringer must not spin: that only keeps the ringer out.
  template <typename Condition>
  void Await(const Condition& holds, bool may_spin = true) {
    for (uint32_t seen = rings_; !holds(); seen = rings_) AwaitRingAfter(seen, may_spin);
  }

 private:
  void AwaitRingAfter(uint32_t seen, bool may_spin);

  std::atomic<uint32_t> rings_ = 0;
  std::atomic<uint32_t> sleepers_ = 0;
};

}  // namespace ddp::runtime
