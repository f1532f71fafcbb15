#include "worker/runtime/comm/whereabouts.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <list>
#include <mutex>

#include <absl/strings/str_cat.h>

#include "common/os/process_tree.h"

namespace ddp::runtime {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

// Only its thread writes it. A reader may see a mix of two moments, unless the thread is stuck.
struct Trail {
  static constexpr int kDeepest = 6;
  struct Frame {
    std::atomic<const char*> what = "";
    std::atomic<int64_t> number = -1;
    std::atomic<Doing::Kind> kind = Doing::kWork;
  };

  const pid_t thread = gettid();
  std::atomic<int> depth = 0;
  std::array<Frame, kDeepest> frames;
};

struct Registry {
  std::mutex mutex;
  std::list<Trail> trails;
};

// Threads outlive the static objects.
Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

class Registration {
 public:
  Registration() {
    const std::lock_guard lock(TheRegistry().mutex);
    trail_ = TheRegistry().trails.emplace(TheRegistry().trails.end());
  }
  ~Registration() {
    const std::lock_guard lock(TheRegistry().mutex);
    TheRegistry().trails.erase(trail_);
  }

  Trail& trail() const { return *trail_; }

 private:
  std::list<Trail>::iterator trail_;
};

Trail& OwnTrail() {
  thread_local const Registration registration;
  return registration.trail();
}

std::atomic<bool> progressed = false;

}  // namespace

Doing::Doing(const char* what, int64_t number, Kind kind) {
  Trail& trail = OwnTrail();
  const int depth = trail.depth.load(kRelaxed);
  if (depth < Trail::kDeepest) {
    trail.frames[depth].what.store(what, kRelaxed);
    trail.frames[depth].number.store(number, kRelaxed);
    trail.frames[depth].kind.store(kind, kRelaxed);
  }
  trail.depth.store(depth + 1, kRelaxed);
}

Doing::~Doing() {
  std::atomic<int>& depth = OwnTrail().depth;
  depth.store(depth.load(kRelaxed) - 1, kRelaxed);
}

Whereabouts FindWhereabouts() {
  Whereabouts found;
  int most_blame = -1;
  const std::lock_guard lock(TheRegistry().mutex);
  for (const Trail& trail : TheRegistry().trails) {
    std::string line;
    Doing::Kind kind = Doing::kWaitForThreads;
    for (int at = 0; at < std::min<int>(trail.depth, Trail::kDeepest); ++at) {
      const Trail::Frame& frame = trail.frames[at];
      absl::StrAppend(&line, at > 0 ? ", " : "", frame.what.load());
      if (const int64_t number = frame.number; number >= 0) absl::StrAppend(&line, " ", number);
      kind = frame.kind;
    }
    const bool held = IsHeld(trail.thread);
    if (held)
      absl::StrAppend(&line, line.empty() ? "the gap between two commands" : "",
                      ", stopped or waiting for a disk");
    if (line.empty()) continue;
    absl::StrAppend(&found.text, "thread ", trail.thread, ": ", line, "\n");
    const int blame = held                             ? 3
                      : kind == Doing::kWaitForThreads ? 0
                      : kind == Doing::kWaitForRanks   ? 1
                                                       : 2;
    if (blame <= most_blame) continue;
    most_blame = blame;
    found.place = line;
    found.waits = blame == 1;
    found.may_take_long = kind == Doing::kLongWork;
  }
  return found;
}

void NoteProgress() {
  if (!progressed.load(kRelaxed)) progressed.store(true, kRelaxed);  // It stays in all caches.
}

bool TakeProgress() { return progressed.exchange(false); }

}  // namespace ddp::runtime
