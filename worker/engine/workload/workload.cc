#include "worker/engine/workload/workload.h"

#include "common/base/digest.h"
#include "common/base/text.h"
#include "worker/engine/backend/numerics.h"
#include "worker/engine/data/image_folder.h"
#include "worker/engine/graph/loss.h"
#include "worker/engine/graph/passes.h"
#include "worker/engine/workload/gpu_advice.h"
#include "worker/engine/workload/labels.h"
#include "worker/engine/workload/objective.h"
#include "worker/engine/workload/optimizer.h"
#include "worker/engine/workload/stored_weights.h"

namespace ddp::engine {
namespace {

Precision PrecisionOf(const v1::JobSpec& spec) {
  if (spec.precision() == "bf16") return Precision::kBf16;
  return spec.precision() == "tf32" ? Precision::kTf32 : Precision::kFp32;
}

Workload WithModel(const v1::JobSpec& spec, const DeviceTraits& traits) {
  Workload workload = {
      spec, Must(Model::Load(spec.model(), {spec.freeze().begin(), spec.freeze().end()}))};
  Must(workload.model.CheckSupported());
  workload.warnings = workload.model.warnings();
  // A pipeline's ranks must all cut the same graph, and unlike devices may differ in these traits.
  const bool may_cut = spec.strategy() == "model_parallel" || spec.strategy() == "auto";
  if (!may_cut || !spec.mix_fingerprints() || spec.device() == "cpu") {
    workload.fused_attention = traits.FusedAttentionIn(PrecisionOf(spec));
    workload.stays_float32 = traits.stays_float32;
  }
  return workload;
}

std::string SomeOf(const std::vector<std::string>& names) {
  constexpr size_t kShown = 4;
  const std::vector<std::string> shown(names.begin(),
                                       names.begin() + std::min(names.size(), kShown));
  return absl::StrCat(
      absl::StrJoin(shown, ", "),
      names.size() > kShown ? absl::StrCat(" and ", names.size() - kShown, " more") : "");
}

void LoadInit(Workload& workload) {
  const std::string& path = workload.spec.init();
  Model& model = workload.model;
  const std::vector<std::string> missing = Must(Within("init", LoadWeights(path, model))).missing;
  Require(missing.size() < model.parameters().size(), "init: ", path,
          " has no tensor with the name and shape of ", "one of the model's, such as ",
          SomeOf(missing), ". Give this model's weights.");
  if (missing.empty()) return;
  workload.warnings.push_back(absl::StrCat("init: ", path, " has nothing of the same shape for ",
                                           SomeOf(missing), ". They start as in the model file."));
}

// The training data sets the schema, and other data follows it.
Request RequestFor(const Workload& workload, Phase phase) {
  const v1::JobSpec& spec = workload.spec;
  Request request = {.spec = spec.data(),
                     .labelled = phase != Phase::kPredict || spec.loss() == "model",
                     .has_classes = spec.loss() != "mse",
                     .takes_integers = IsInteger(workload.model.inputs()[0].type),
                     .shifts_tokens = !spec.loss_options().has_shift_labels() ||
                                      spec.loss_options().shift_labels()};
  if (phase != Phase::kTrain) request.schema = workload.schema;
  for (const ModelInput& input : workload.model.inputs()) request.input_names.push_back(input.name);
  return request;
}

void LoadData(Workload& workload, Phase phase, const v1::DataFiles& files, const std::string& key) {
  const Dataset& data = workload.data[phase] =
      Must(Dataset::Load(files, key, RequestFor(workload, phase), SlotsFor(workload.model),
                         workload.spec.loss() == "model"));
  if (phase == Phase::kTrain) workload.schema = data.source().schema;
  if (const int64_t skipped = data.source().skipped; skipped > 0) {
    workload.skipped += skipped;
    workload.warnings.push_back(absl::StrCat(key, ": skipped ", Count(skipped, "bad sample"),
                                             "; the first is ", data.source().first_skipped));
  }
}

// Checks the data against the model, and returns its multiply-adds for each sample and weight.
double Survey(Workload& workload, Phase phase) {
  const v1::JobSpec& spec = workload.spec;
  const Model& model = workload.model;
  const Dataset& data = workload.data.at(phase);
  const bool training = phase == Phase::kTrain;
  const int64_t exported = model.inputs()[0].shape[0];
  Graph graph = {.samples = exported > 0 && exported <= spec.global_batch() ? exported : 2};
  const std::vector<Tensor> outputs = Outputs(graph, model, data, training);
  if (phase != Phase::kPredict) AppendLoss(graph, spec, model, data, outputs, training);
  CheckValues(graph, spec, model, data);
  if (training) {
    std::ranges::copy(
        LossWarnings(graph, spec, model, data, outputs[ScoredOutput(spec, model, true)]),
        std::back_inserter(workload.warnings));
  }
  return static_cast<double>(MultiplyAdds(graph)) / static_cast<double>(graph.samples) /
         static_cast<double>(model.weights().size());
}

void WarnOfIdleSteps(Workload& workload) {
  const v1::ScheduleSpec& rates = workload.spec.schedule();
  const int64_t idle = workload.schedule.total_steps() - rates.steps();
  if (rates.steps() == 0 || idle <= 0 || rates.final_factor() > 0) return;
  workload.warnings.push_back(absl::StrCat("schedule.steps is ", rates.steps(), ", so the last ",
                                           Count(idle, "step"),
                                           " would train at a rate of 0. Raise or remove it (a "
                                           "resumed job then needs --reschedule), or set "
                                           "schedule.final_factor."));
}

// Returns the multiply-adds for each sample and weight.
double ChooseMicroBatch(Workload& workload, Phase phase) {
  const v1::JobSpec& spec = workload.spec;
  const double uses_per_weight = Survey(workload, phase);
  workload.micro_batch = spec.has_micro_batch()
                             ? std::min(spec.micro_batch(), spec.global_batch())
                             : DefaultMicroBatch(spec.global_batch(), uses_per_weight,
                                                 workload.model.has_batch_norm());
  return uses_per_weight;
}

Workload LoadForTraining(const v1::JobSpec& spec, const DeviceTraits& traits) {
  Workload workload = WithModel(spec, traits);
  const Model& model = workload.model;
  if (!spec.init().empty()) LoadInit(workload);
  const std::string scored = model.output_names(true)[ScoredOutput(spec, model, true)];
  workload.update = Must(PlanUpdate(spec, model.parameters(), model.ReachedFrom(scored)));
  workload.slots = SlotsOf(spec.optimizer());
  workload.model_digest = Digest()
                              .Add(model.GraphDigest())
                              .Add(WeightsDigest(model.parameters(), model.weights()))
                              .Hex();

  const v1::DataSpec& data = spec.data();
  LoadData(workload, Phase::kTrain, data.train(), "data.train");
  const double uses_per_weight = ChooseMicroBatch(workload, Phase::kTrain);
  if (traits.kind == "cuda") {
    std::ranges::copy(GpuAdvice({PrecisionOf(spec), spec.global_batch(), workload.micro_batch,
                                 std::ssize(model.weights()), uses_per_weight}),
                      std::back_inserter(workload.warnings));
  }
  if (data.has_validation())
    LoadData(workload, Phase::kValidation, data.validation(), "data.validation");
  if (data.has_test()) LoadData(workload, Phase::kTest, data.test(), "data.test");
  for (const auto& [phase, samples] : workload.data) {
    if (phase != Phase::kTrain) Survey(workload, phase);
  }
  if (data.validation_split() > 0)
    workload.data[Phase::kValidation] =
        Must(workload.data[Phase::kTrain].HoldBack(data.validation_split()));
  workload.schedule = Must(Schedule::Create(spec, workload.train().size()));
  WarnOfIdleSteps(workload);
  return workload;
}

}  // namespace

absl::StatusOr<Workload> Workload::Load(const v1::JobSpec& spec, const DeviceTraits& traits) {
  return Catching([&] { return LoadForTraining(spec, traits); });
}

absl::StatusOr<Workload> Workload::LoadTrained(const v1::JobSpec& spec, const std::string& weights,
                                               Phase phase, const DeviceTraits& traits) {
  return Catching([&] {
    Workload workload = WithModel(spec, traits);
    const v1::DataSpec& data = spec.data();
    // A checkpoint leaves buffers, and the names of classes and columns, to the job's other files.
    const bool is_checkpoint = IsCheckpoint(weights);
    if (is_checkpoint && !spec.init().empty()) LoadInit(workload);
    workload.warnings.clear();
    const LoadedWeights loaded = Must(LoadWeights(weights, workload.model));
    Require(loaded.missing.empty(), weights, " has nothing of the same shape for ",
            SomeOf(loaded.missing), ". Give weights that were trained with ", spec.model(), ".");
    workload.schema =
        is_checkpoint
            ? ReadSource(data.train(), "data.train", RequestFor(workload, Phase::kTrain)).schema
            : loaded.schema;
    if (data.has_test()) {
      LoadData(workload, phase, data.test(), "data");
    } else {
      LoadData(workload, Phase::kTrain, data.train(), "data.train");
      Dataset all = std::move(workload.data.extract(Phase::kTrain).mapped());
      workload.data[phase] = Must(all.HoldBack(data.validation_split()));
    }
    ChooseMicroBatch(workload, phase);
    // Outputs are not summed, so each micro-batch is a batch.
    if (phase == Phase::kPredict) workload.spec.set_global_batch(workload.micro_batch);
    return workload;
  });
}

absl::StatusOr<Graph> Workload::GraphFor(Phase phase, int64_t samples) const {
  return Catching([&] {
    Graph graph = {.samples = samples,
                   .precision = PrecisionOf(spec),
                   .fused_attention = fused_attention,
                   .stays_float32 = stays_float32};
    const bool training = phase == Phase::kTrain;
    const std::vector<Tensor> outputs = Outputs(graph, model, data.at(phase), training);
    const Tensor sums = phase == Phase::kPredict
                            ? Flattened(outputs)
                            : AppendLoss(graph, spec, model, data.at(phase), outputs, training);
    training ? FinishWithGradients(graph, sums, model.trained_size()) : FinishForward(graph, sums);
    return graph;
  });
}

std::vector<int64_t> Workload::BatchSizes(Phase phase) const {
  const int64_t samples = data.at(phase).size();
  const int64_t full = std::min(spec.global_batch(), samples);
  if (samples % full == 0 || (phase == Phase::kTrain && spec.drop_last())) return {full};
  return {full, samples % full};
}

std::string Workload::ContentDigest() const {
  std::string digest = model_digest;
  for (const auto& [phase, samples] : data) digest += samples.digest();
  return digest + FingerprintOn("");
}

std::string Workload::FingerprintOn(const std::string& device) const {
  std::string fingerprint = device;
  if (device.starts_with("cpu") && PrecisionOf(spec) == Precision::kBf16) fingerprint += ", bf16";
  if (const auto& images = train().source().images; images != nullptr && !images->decoded().empty())
    absl::StrAppend(&fingerprint, ", decoded images ", images->decoded().substr(0, 8));
  return fingerprint;
}

v1::JobResult Workload::Provenance() const {
  v1::JobResult result;
  result.set_model_digest(model_digest);
  result.set_numerics_version(NumericsVersion());
  v1::DataDigests& digests = *result.mutable_data_digests();
  digests.set_train(train().digest());
  if (spec.data().has_validation()) digests.set_validation(data.at(Phase::kValidation).digest());
  if (spec.data().has_test()) digests.set_test(data.at(Phase::kTest).digest());
  return result;
}

v1::TrainingPlan Workload::Plan() const {
  const auto size_of = [&](Phase phase) {
    return data.contains(phase) ? data.at(phase).size() : 0;
  };
  v1::TrainingPlan plan;
  plan.set_global_batch(spec.global_batch());
  plan.set_micro_batch(micro_batch);
  plan.set_train_samples(size_of(Phase::kTrain));
  plan.set_validation_samples(size_of(Phase::kValidation));
  plan.set_test_samples(size_of(Phase::kTest));
  plan.set_skipped_samples(skipped);
  plan.set_steps_per_epoch(schedule.steps_per_epoch());
  plan.set_last_batch(schedule.Plan(schedule.steps_per_epoch() - 1).positions.size());
  plan.set_total_steps(schedule.total_steps());
  plan.set_frozen_parameters(model.CountParameters(true));
  plan.set_parameters(model.CountParameters(false) + plan.frozen_parameters());
  for (const std::string& warning : warnings) plan.add_warnings(Printable(warning));
  return plan;
}

}  // namespace ddp::engine
