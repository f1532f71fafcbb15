#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "common/base/stopwatch.h"
#include "worker/runtime/checkpoint/checkpoint_file.h"

namespace ddp::runtime {

// Says which checkpoint is kept besides the latest ones.
struct CheckpointRanking {
  std::optional<int64_t> best_validation;  // A step.
  // Otherwise the one with the lowest of these, if there is this function.
  std::function<double(int64_t step)> training_loss;
};

// Decides when a checkpoint is due, writes it on a thread of its own, and removes those that are
// neither among the latest nor the best. A failure is a warning: training goes on, and older
// checkpoints stay.
class CheckpointManager {
 public:
  using Warn = std::function<void(const std::string&)>;
  using OnWritten = std::function<void(int64_t step, int64_t best_step)>;

  static constexpr size_t kMaxBacklogBytes = size_t{256} << 20;

  // `output` is empty for a job that has none.
  CheckpointManager(std::string output, v1::CheckpointSpec spec, Math math, RateChanges rates,
                    Warn warn, OnWritten on_written);

  bool IsDueAt(int64_t step) const;
  // By the clock, and only once the previous one is written.
  bool IsOverdue();
  // As if one had been saved just now.
  void Postpone() { since_save_ = {}; }
  bool HasAny() const { return !output_.empty() && !ListCheckpoints(output_).empty(); }

  // Never waits for the disk. The latest and the best are always written, and so are those that
  // `keep` would retain, as far as kMaxBacklogBytes holds them.
  void Save(std::shared_ptr<const OutputFolder> folder, SavedState state,
            CheckpointRanking ranking);
  void AwaitIdle();
  // Waits, and says why the latest one that was asked for is not on disk.
  absl::Status Outcome();
  // For one that failed before it came to Save.
  void NoteFailure(int64_t step, const std::string& problem, bool warns);

  // As ReadNewestCheckpoint.
  absl::StatusOr<bool> ReadNewest(const std::function<absl::Status(const SavedState&)>& take,
                                  std::optional<int64_t> before = {});

 private:
  struct Request {
    std::shared_ptr<const OutputFolder> folder;
    SavedState state;
    CheckpointRanking ranking;
  };

  // Drops waiting requests. Returns the step of one that only the limit on bytes has cost.
  std::optional<int64_t> MakeRoom(int64_t newest, std::optional<int64_t> best);
  void Serve(const std::stop_token& closing);
  absl::Status Write(const Request& request) const;
  // Returns the best one's step, or 0.
  int64_t RemoveOld(const Request& request) const;

  const std::string output_;
  const v1::CheckpointSpec spec_;
  const Math math_;
  const RateChanges rates_;
  const Warn warn_;
  const OnWritten on_written_;
  Stopwatch since_save_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Request> waiting_;
  bool writing_ = false;
  bool has_warned_of_backlog_ = false;
  absl::Status outcome_;
  std::jthread thread_;
};

}  // namespace ddp::runtime
