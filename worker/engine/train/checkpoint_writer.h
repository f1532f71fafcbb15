#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "worker/engine/train/training_state.h"
#include "worker/engine/workload/workload.h"
#include "worker/runtime/output/output_folder.h"

namespace ddp::engine {

// Writes checkpoints on a thread of its own, and removes those that are neither among the latest
// nor the best. A failure is a warning: training goes on, and older checkpoints stay.
class CheckpointWriter {
 public:
  using Warn = std::function<void(const std::string&)>;

  CheckpointWriter(const Workload& workload, std::string fingerprint, Warn warn);

  // If the disk is slower than the requests, only the latest of those that wait is written.
  void Save(std::shared_ptr<const runtime::OutputFolder> folder,
            std::shared_ptr<const TrainingState> state);

  void AwaitIdle();

 private:
  void Serve(const std::stop_token& closing);
  absl::Status Write(const runtime::OutputFolder& folder, const TrainingState& state) const;

  const Workload& workload_;
  const std::string fingerprint_;
  const Warn warn_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::shared_ptr<const runtime::OutputFolder> folder_;
  std::shared_ptr<const TrainingState> pending_;
  bool writing_ = false;
  std::jthread thread_;
};

}  // namespace ddp::engine
