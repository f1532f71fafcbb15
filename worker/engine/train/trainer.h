#pragma once

#include <atomic>

#include "worker/engine/train/sync_point.h"
#include "worker/engine/train/trace.h"

namespace ddp::engine {

// One worker's part in an ONNX job, through all of its generations.
class Trainer {
 public:
  // `fingerprint` is the device's, as probed.
  Trainer(const Workload& workload, Device& device, const std::string& fingerprint,
          runtime::SupervisorLink& link, const v1::Prepare& job);
  ~Trainer() { device_.Trace(nullptr); }

  runtime::ElasticSession& session() { return session_; }

  // Takes part in the session's new generation: catches up, trains to the job's end, evaluates and,
  // as rank 0, writes the results. After PeerLost its state is that of a whole step, ready for the
  // next generation. After Cancelled it is to leave.
  absl::Status Run();

  // Writes a checkpoint now, in the name of `generation`, or with 0 only if it has the output.
  absl::Status Save(int64_t generation);

  // Any thread may ask.
  double longest_step_seconds() const { return longest_step_seconds_; }

 private:
  absl::Status Train();
  absl::Status FinishStep(const BatchStats& stats);
  absl::Status Conclude();
  absl::Status WriteTrace();

  const Workload& workload_;
  Device& device_;
  runtime::ElasticSession session_;
  StepExecutor executor_{device_, workload_};
  EngineState state_{workload_, executor_, session_};
  Evaluator evaluator_{workload_, executor_, state_, session_};
  SyncPoint sync_point_{workload_, device_, executor_, state_, evaluator_, session_};

  std::atomic<double> longest_step_seconds_ = 0;
  Trace trace_;
  Profile profile_;
};

}  // namespace ddp::engine
