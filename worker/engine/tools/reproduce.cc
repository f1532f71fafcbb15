#include "worker/engine/tools/reproduce.h"

#include <absl/strings/match.h>

#include "common/base/digest.h"
#include "common/base/text.h"
#include "worker/engine/tools/probe.h"
#include "worker/engine/train/checkpoint.h"
#include "worker/engine/train/step_executor.h"

namespace ddp::engine {
namespace {

using StateValues = std::vector<float>;

// The job with the learning rates that `step` was trained with.
v1::JobSpec JobAt(const v1::JobResult& result, int64_t step) {
  v1::JobSpec spec = result.job();
  const auto& changes = result.plan().reschedules();
  for (auto later = changes.rbegin(); later != changes.rend() && later->step() > step; ++later) {
    for (const std::string& change : later->changes()) {
      Require(!absl::StartsWith(change, "optimizer.groups"),
              "the run does not record the optimizer.groups that it had until step ", later->step(),
              ". Give a later --from.");
    }
    spec.mutable_optimizer()->set_lr(later->earlier_lr());
    *spec.mutable_schedule() = later->earlier_schedule();
  }
  return spec;
}

void CheckFiles(const Workload& workload, const v1::JobResult& result) {
  const char* advice =
      " not what the run trained on. Restore that, or name a job file with the right paths: --job "
      "FILE.";
  const v1::JobSpec& spec = workload.spec;
  Require(workload.model_digest == result.model_digest(), "model: ", spec.model(),
          spec.init().empty() ? "" : ", with init: " + spec.init() + ",", " is", advice);
  Require(workload.train().digest() == result.data_digests().train(),
          "data.train: ", absl::StrJoin(spec.data().train().inputs(), ", "),
          ", with its labels, is", advice);
}

StateValues Replay(Device& device, const v1::JobResult& result, Workload& workload, Range steps,
                   std::optional<StateValues> values) {
  for (int64_t step = steps.first, end = step; step < steps.end; step = end) {
    if (step > steps.first) workload = Must(Workload::Load(JobAt(result, step), device.traits()));
    end = steps.end;
    for (const v1::Reschedule& change : result.plan().reschedules()) {
      if (change.step() > step) end = std::min(end, change.step());
    }
    StepExecutor executor(device, workload);
    Must(executor.TakePlace(0, 1));
    if (values) executor.state().Set(runtime::StateShard(*std::move(values)));
    Must(executor.state().Place());
    Must(executor.Train({step, end}, {}, [](const BatchStats&) { return absl::OkStatus(); }));
    values = Must(executor.state().ReadValues(workload.state_size()));
  }
  return std::move(values).value_or(StateValues());
}

// The weights, then each of the optimizer's vectors, without the padding between tensors.
std::string StateDigest(const Workload& workload, std::span<const float> values) {
  Digest digest;
  ForEachTensor(workload.model, values,
                [&](std::span<const float> tensor) { digest.Add(std::as_bytes(tensor)); });
  return digest.Hex();
}

v1::Reproduction Run(Device& device, const v1::ReproduceRequest& request) {
  const v1::JobResult& result = request.result();
  // Early stopping keeps earlier weights than the last.
  const int64_t kept = result.has_validation() ? result.validation().step() : result.steps();
  const std::map<int64_t, std::string> checkpoints = runtime::ListCheckpoints(request.output());
  std::set<int64_t> stops;
  if (result.has_weights_digest()) stops.insert(kept);
  Shape starts = {0};
  for (const auto& [step, path] : checkpoints) {
    if (step > 0 && step <= result.steps()) stops.insert(step), starts.push_back(step);
  }
  Require(!stops.empty(), request.output(), " has neither a checkpoint nor a finished model.");
  if (starts.back() == *stops.rbegin()) starts.pop_back();
  const int64_t from = request.has_from_step() ? request.from_step() : starts.back();
  Require(std::ranges::count(starts, from) > 0, "--from must be one of ",
          absl::StrJoin(starts, ", "), ": the start, or a checkpoint that another one follows.");
  const int64_t to = *stops.upper_bound(from);

  Workload workload = Must(Workload::Load(JobAt(result, from), device.traits()));
  CheckFiles(workload, result);
  v1::Reproduction found;
  found.set_from_step(from);
  found.set_to_step(to);
  found.set_fingerprint(workload.FingerprintOn(Must(ProbeDevice(device)).fingerprint()));
  if (!result.plan().mixed_history()) found.set_stored_fingerprint(result.fingerprint());
  std::optional<StateValues> start;
  if (from > 0) start = Must(ReadStoredValues(workload, checkpoints.at(from)));
  if (checkpoints.contains(to)) {
    found.set_stored_state_digest(
        StateDigest(workload, Must(ReadStoredValues(workload, checkpoints.at(to)))));
  }
  if (to == kept) found.set_stored_weights_digest(result.weights_digest());

  const StateValues values = Replay(device, result, workload, {from, to}, std::move(start));
  found.set_state_digest(StateDigest(workload, values));
  found.set_weights_digest(WeightsDigest(workload.model.parameters(), values));
  const auto agrees = [](const std::string& stored, const std::string& ours) {
    return stored.empty() || stored == ours;
  };
  found.set_same(agrees(found.stored_state_digest(), found.state_digest()) &&
                 agrees(found.stored_weights_digest(), found.weights_digest()));
  return found;
}

}  // namespace

absl::StatusOr<v1::Reproduction> Reproduce(Device& device, const v1::ReproduceRequest& request) {
  return Catching([&] { return Run(device, request); });
}

}  // namespace ddp::engine
