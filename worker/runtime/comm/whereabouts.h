#pragma once

#include <cstdint>
#include <string>

// What this process's threads are doing, for the message about a job that makes no progress.

namespace ddp::runtime {

// Names the calling thread's work while it lives, inside that of any earlier one.
class Doing {
 public:
  enum Kind {
    kWork,
    kLongWork,  // It loads, compiles or stores.
    kWaitForRanks,
    kWaitForThreads,
  };

  // `what` must be a literal. A `number` that is not negative follows it.
  explicit Doing(const char* what, int64_t number = -1, Kind kind = kWork);
  Doing(const Doing&) = delete;
  ~Doing();
};

struct Whereabouts {
  std::string place;  // Of the thread that holds this rank up.
  std::string text;   // A line for each thread.
  bool waits = false;
  bool may_take_long = false;
};
Whereabouts FindWhereabouts();

// Some work has been finished.
void NoteProgress();
// Whether any has, since the previous call.
bool TakeProgress();

}  // namespace ddp::runtime
