#pragma once

#include <functional>

#include "worker/runtime/comm/process_group.h"

namespace ddp::engine::cpu {

// Lets a thread that has finished its micro-batches compute the last one of a slower thread on its
// host. That thread then adds the result to the tree just as it would have added its own, so no bit
// changes, and no other rank needs to know.
//
// All ranks of the group must begin the same steps. Each stream is used by its own thread.
class Takeovers {
 public:
  struct Task {
    uint32_t micro_batch = 0;
    std::span<const int64_t> rows;
    float* sums = nullptr;  // Where its result goes.
  };
  // A stream's place on its rank's board.
  struct Slot;

  explicit Takeovers(runtime::ProcessGroup& group) : group_(group) {}

  void BeginStep() { ++step_; }

  // False if the board has no room for it.
  bool Offer(int stream, uint32_t micro_batch, std::span<const int64_t> rows, int64_t sums_size);
  // The offered one will start after `ahead` others, which take about `seconds` each.
  void Forecast(int stream, int64_t ahead, double seconds);
  // Ends the offer. If it was taken, waits for its sums. Null if the stream must compute them.
  const float* Withdraw(int stream);

  // Calls `compute` for an offer of this many rows, if `seconds` for it would end it sooner.
  bool Help(int64_t rows, double seconds, const std::function<void(const Task&)>& compute);

 private:
  Slot* SlotOf(int rank, int stream) const;

  runtime::ProcessGroup& group_;
  uint64_t step_ = 0;
};

}  // namespace ddp::engine::cpu
