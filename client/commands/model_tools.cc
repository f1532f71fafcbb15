// The commands that need the engine but no cluster. A ddp-trainer on this host does their work.

#include <unistd.h>

#include <filesystem>
#include <iostream>

#include <absl/strings/ascii.h>

#include "client/commands/commands.h"
#include "client/commands/staged_files.h"
#include "common/job/gpu_probe.h"
#include "common/os/cores.h"

namespace ddp {
namespace {

constexpr int64_t kLongestComplaint = 1 << 20;

std::string FormOf(const Context& context) { return context.json ? "json" : "text"; }

ExitStatus RunEngine(std::vector<std::string> words, const std::string& input) {
  words.insert(words.begin(), TrainerPath());
  DDP_ASSIGN_OR_RETURN(const UniqueFd given, Subprocess::Input(input));
  DDP_ASSIGN_OR_RETURN(Pipe errors, Pipe::Create());
  DDP_ASSIGN_OR_RETURN(
      const auto engine,
      Subprocess::Start(words, {{STDIN_FILENO, given.get()}, {STDERR_FILENO, errors.write.get()}}));
  errors.write = UniqueFd();
  DDP_ASSIGN_OR_RETURN(const std::string said,
                       ReadAll(errors.read.get(), "the engine's errors", kLongestComplaint));
  const absl::Status ended = engine->Wait();
  if (!ended.ok() && said.empty()) return Within("ddp-trainer", ended);
  if (!ended.ok()) return BadInput(absl::StripAsciiWhitespace(said));
  std::cerr << said;
  return 0;
}

absl::StatusOr<std::string> ResultOf(const v1::JobSpec& spec) {
  const std::string path = spec.output() + "/model.safetensors";
  if (std::error_code ignored; IsObjectPath(path) || std::filesystem::exists(path, ignored))
    return path;
  const std::string newest = Glob(spec.output() + "/checkpoints/step-*.ckpt").back();
  return BadInput(path, " does not exist. Train the job first, or give --weights",
                  newest.ends_with("*.ckpt") ? "." : " " + newest);
}

// Leaves them in data.test, or that empty for the samples that validation_split holds back.
absl::Status ChooseSamples(const InferenceOptions& options, v1::DataSpec& data) {
  if (!options.inputs.empty()) {
    data.clear_test();
    for (const std::string& path : options.inputs) data.mutable_test()->add_inputs(path);
  } else if (options.split == "validation" || !data.has_test()) {
    data.clear_test();
    if (options.split == "test" || (!data.has_validation() && data.validation_split() == 0)) {
      return BadInput(options.job.path, " has no data.",
                      options.split.empty() ? "test" : options.split,
                      ". Give the samples after it.");
    }
    if (data.has_validation()) *data.mutable_test() = data.validation();
  }
  if (options.labels.empty()) return absl::OkStatus();
  if (!data.has_test())
    return BadInput("--labels needs their samples. Give those after the job file.");
  data.mutable_test()->set_labels(options.labels);
  return absl::OkStatus();
}

ExitStatus UseTrainedModel(const char* command, const Context& context,
                           const InferenceOptions& options) {
  DDP_ASSIGN_OR_RETURN(v1::JobSpec spec, options.job.Load());
  DDP_ASSIGN_OR_RETURN(std::string weights,
                       options.weights.empty() ? ResultOf(spec) : options.weights);
  DDP_RETURN_IF_ERROR(ChooseSamples(options, *spec.mutable_data()));
  StagedFiles staged;
  spec.clear_init();
  spec.mutable_data()->clear_validation();
  v1::DataFiles train = spec.data().train();
  if (spec.data().has_test())
    spec.mutable_data()->clear_train();  // It is not read, and may be large.
  DDP_RETURN_IF_ERROR(staged.Stage(spec));
  DDP_RETURN_IF_ERROR(staged.Stage("init", weights));
  if (!spec.data().has_train()) *spec.mutable_data()->mutable_train() = std::move(train);
  DDP_ASSIGN_OR_RETURN(const std::string device, DeviceFor(spec));
  std::vector<std::string> words = {command, device, FormOf(context), weights};
  if (options.raw_outputs) words.emplace_back("raw");
  return RunEngine(words, spec.SerializeAsString());
}

}  // namespace

absl::StatusOr<std::string> DeviceFor(const v1::JobSpec& spec) {
  if (spec.device() != "cpu") {
    const absl::StatusOr<std::vector<v1::Gpu>> gpus = UsableGpus();
    if (gpus.ok()) return absl::StrCat("cuda:", gpus->front().index());
    if (spec.device() == "cuda")
      return BadInput("device is cuda, but ", gpus.status().message(), ".");
  }
  return absl::StrCat("cpu:", UsableCores());
}

ExitStatus Inspect(const Context& context, const InspectOptions& options) {
  std::vector<std::string> words = {"inspect", FormOf(context), options.model};
  StagedFiles staged;
  DDP_RETURN_IF_ERROR(staged.Stage("model", words.back()));
  for (const int64_t size : options.sample_shape) words.push_back(absl::StrCat(size));
  return RunEngine(words, "");
}

ExitStatus Evaluate(const Context& context, const InferenceOptions& options) {
  return UseTrainedModel("evaluate", context, options);
}
ExitStatus Predict(const Context& context, const InferenceOptions& options) {
  return UseTrainedModel("predict", context, options);
}

}  // namespace ddp
