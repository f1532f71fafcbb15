#include "worker/engine/train/trainer.h"

#include <cmath>

#include "worker/engine/train/metrics.h"
#include "worker/engine/train/recovery.h"
#include "worker/engine/workload/rates.h"
#include "worker/engine/workload/safetensors.h"
#include "worker/runtime/comm/whereabouts.h"

namespace ddp::engine {
namespace {

void AddProfile(const Profile& profile, v1::JobResult& result) {
  for (const auto& [name, cost] : profile) {
    v1::KernelTime& kernel = *result.add_profile();
    kernel.set_name(name);
    kernel.set_calls(cost.calls);
    kernel.set_seconds(cost.seconds);
    kernel.set_flops(cost.flops);
  }
  std::sort(result.mutable_profile()->begin(), result.mutable_profile()->end(),
            [](const auto& a, const auto& b) { return a.seconds() > b.seconds(); });
}

v1::JobResult ProvenanceOf(const Workload& workload, const v1::Prepare& job) {
  v1::JobResult result = workload.Provenance();
  *result.mutable_job() = job.has_submitted() ? job.submitted() : workload.spec;
  return result;
}

}  // namespace

Trainer::Trainer(const Workload& workload, Device& device, const std::string& fingerprint,
                 runtime::SupervisorLink& link, const v1::Prepare& job)
    : workload_(workload),
      device_(device),
      session_(link, {.run_id = job.run_id(),
                      .output = workload.spec.output(),
                      .resume = workload.spec.resume(),
                      .checkpoint = workload.spec.checkpoint(),
                      .math = workload.Math(),
                      .fingerprint = workload.FingerprintOn(fingerprint),
                      .rates = {RateKeys(workload), workload.spec.reschedule()},
                      .provenance = ProvenanceOf(workload, job),
                      .owner = job.owner()}) {
  if (workload.spec.trace())
    device_.Trace([this](const Activity& activity) { trace_.Add(activity); });
}

absl::Status Trainer::Run() {
  executor_.Disconnect();
  absl::Status status = Train();
  // After a success, peers may still be reading what this rank sent last.
  if (!status.ok()) executor_.Disconnect();
  return status;
}

absl::Status Trainer::Train() {
  if (workload_.spec.profile()) DDP_RETURN_IF_ERROR(device_.EnableProfile());
  DDP_RETURN_IF_ERROR(Recover(workload_, device_, executor_, state_, session_));
  sync_point_.BeginGeneration();
  while (true) {
    DDP_ASSIGN_OR_RETURN(const int64_t next_sync, sync_point_.Meet());
    if (state_.IsFinished()) return Conclude();
    device_.ProfileInto(workload_.spec.profile() ? &profile_ : nullptr);
    const absl::Status trained = executor_.Train({state_.steps(), next_sync}, session_.over(),
                                                 std::bind_front(&Trainer::FinishStep, this));
    device_.ProfileInto(nullptr);
    DDP_RETURN_IF_ERROR(trained);
  }
}

absl::Status Trainer::FinishStep(const BatchStats& stats) {
  TrainingState& progress = state_.progress();
  if (!std::isfinite(stats.loss)) {
    return Diverged(absl::StrCat("the loss is ", std::isnan(stats.loss) ? "NaN" : "infinite",
                                 " at step ", progress.steps() + 1),
                    progress.steps());
  }
  const double seconds = state_.TakeStepSeconds();
  progress.history.push_back(stats);
  progress.train_seconds += seconds;
  longest_step_seconds_ = std::max(longest_step_seconds(), seconds);
  if (workload_.spec.trace()) trace_.AddStep(seconds);
  if (session_.leads()) RecordLatestStep(session_.recorder(), workload_, progress);
  return absl::OkStatus();
}

absl::Status Trainer::Conclude() {
  if (workload_.spec.trace()) DDP_RETURN_IF_ERROR(WriteTrace());
  v1::JobResult findings;
  DDP_ASSIGN_OR_RETURN(const std::span<const float> weights, evaluator_.Conclude(findings));
  DDP_RETURN_IF_ERROR(CheckDataIsUnchanged());
  DDP_RETURN_IF_ERROR(
      runtime::Barrier(session_.group()));  // So the test data was unchanged on all.
  if (!session_.leads()) return absl::OkStatus();
  const runtime::Doing doing("writing the results", -1, runtime::Doing::kLongWork);
  const Model& model = workload_.model;
  const int64_t steps = findings.has_validation() ? findings.validation().step() : state_.steps();
  AddProfile(profile_, findings);
  findings.set_weights_digest(WeightsDigest(model.parameters(), weights));
  session_.checkpoints().AwaitIdle();
  return session_.recorder().Succeed(findings, [&](const runtime::OutputFolder& output) {
    DDP_RETURN_IF_ERROR(output.Write(
        runtime::kWeightsFile,
        ToSafetensors(model.parameters(), weights, workload_.schema, model.buffers(), steps)));
    DDP_ASSIGN_OR_RETURN(const std::string onnx, model.Serialize(weights));
    return output.Write(runtime::kModelFile, onnx);
  });
}

absl::Status Trainer::WriteTrace() {
  DDP_ASSIGN_OR_RETURN(
      const std::vector<std::string> events,
      runtime::Gather(session_.group(), session_.members(), trace_.Events(session_.rank())));
  if (!session_.leads()) return absl::OkStatus();
  return session_.output()->Write(runtime::kTraceFile, Trace::File(events));
}

absl::Status Trainer::Save(int64_t generation) {
  if (state_.steps() == 0 || (generation == 0 && session_.output() == nullptr))
    return absl::OkStatus();
  // A rank with a shard is told this only once its peers are gone, and has nothing to add.
  if (!state_.HasAllValues()) return absl::OkStatus();
  DDP_RETURN_IF_ERROR(CheckDataIsUnchanged());
  executor_.Disconnect();
  if (generation > 0) {
    session_.GoOnAlone(generation);
    DDP_RETURN_IF_ERROR(session_.FollowLead());
    RecordHistory(session_.recorder(), workload_, state_.progress());
    RecordValidations(session_.recorder(), workload_, state_.progress().validations);
  }
  DDP_ASSIGN_OR_RETURN(auto values, executor_.state().ReadValues(workload_.state_size()));
  state_.SaveCheckpoint(state_.WithValues(std::move(values)));
  return session_.checkpoints().Outcome();
}

}  // namespace ddp::engine
