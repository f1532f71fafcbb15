// The commands that need the engine but no cluster. A ddp-trainer on this host does their work.

#include <unistd.h>

#include <filesystem>
#include <iostream>

#include <absl/strings/ascii.h>

#include "client/commands/commands.h"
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

ExitStatus UseTrainedModel(const char* command, const Context& context,
                           const InferenceOptions& options) {
  DDP_ASSIGN_OR_RETURN(v1::JobSpec spec, options.job.Load());
  spec.set_init(options.weights.empty() ? spec.output() + "/model.safetensors" : options.weights);
  if (std::error_code ignored;
      options.weights.empty() && !std::filesystem::exists(spec.init(), ignored))
    return BadInput(spec.init(), " does not exist. Train the job first, or give --weights.");
  v1::DataSpec& data = *spec.mutable_data();
  if (!options.inputs.empty()) {
    data.clear_test();
    for (const std::string& path : options.inputs) data.mutable_test()->add_inputs(path);
  } else if (!data.has_test()) {
    if (!data.has_validation())
      return BadInput(options.job.path, " has no data.test. Give the samples after it.");
    *data.mutable_test() = data.validation();
  }
  if (!options.labels.empty()) data.mutable_test()->set_labels(options.labels);
  DDP_ASSIGN_OR_RETURN(const std::string device, DeviceFor(spec));
  std::vector<std::string> words = {command, device, FormOf(context)};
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
