#pragma once

#include "worker/engine/train/engine_state.h"

namespace ddp::engine {

// Validates a job as it trains, and scores the weights that it ends with. Every rank must make the
// same calls.
class Evaluator {
 public:
  Evaluator(const Workload& workload, StepExecutor& executor, EngineState& state,
            runtime::ElasticSession& session)
      : workload_(workload), executor_(executor), state_(state), session_(session) {}

  // 0 without validation data.
  int64_t StepsBetweenValidations() const;
  // Returns whether it validated, with the best result so far.
  absl::StatusOr<bool> ValidateIfDue();

  // Adds the last evaluations to `findings`, and returns the weights that the job ends with. It
  // leaves the state alone, so that a longer job goes on as if this one had never ended.
  absl::StatusOr<std::span<const float>> Conclude(v1::JobResult& findings);

 private:
  absl::StatusOr<EvalMetrics> Evaluate(Phase phase);
  absl::StatusOr<EvalMetrics> TestBestWeights();
  void Record(const std::vector<EvalMetrics>& validations);

  const Workload& workload_;
  StepExecutor& executor_;
  EngineState& state_;
  runtime::ElasticSession& session_;
};

}  // namespace ddp::engine
