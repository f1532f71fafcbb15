#include "worker/engine/tools/predict.h"

#include <iostream>

#include "common/base/text.h"
#include "common/job/evaluation_text.h"
#include "common/job/json.h"
#include "common/os/files.h"
#include "ddp/v1/model_tools.pb.h"
#include "worker/engine/graph/elementary.h"
#include "worker/engine/train/step_executor.h"
#include "worker/engine/workload/objective.h"

namespace ddp::engine {
namespace {

absl::Status Prepare(const Workload& workload, StepExecutor& executor) {
  for (const std::string& warning : workload.warnings)
    std::cerr << "warning: " << Printable(warning) << '\n';
  return executor.TakePlace(0, 1);
}

void AddGuesses(std::span<const float> logits, const Workload& workload,
                v1::Prediction& prediction) {
  Shape order = Sequence(std::ssize(logits));
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return logits[a] > logits[b]; });
  const auto odds = [&](int64_t index) { return Exp(double{logits[index]} - logits[order[0]]); };
  double sum = 0;
  for (const int64_t index : order) sum += odds(index);
  const std::vector<std::string>& names = workload.schema.classes;
  for (const int64_t index :
       std::span(order).first(std::min<size_t>(order.size(), workload.spec.evaluation().top_k()))) {
    v1::Prediction::Guess& guess = *prediction.add_top();
    guess.set_index(index);
    guess.set_label(index < std::ssize(names) ? Printable(names[index]) : absl::StrCat(index));
    guess.set_probability(static_cast<float>(odds(index) / sum));
  }
}

std::string InWords(const v1::Prediction& prediction) {
  std::string line = prediction.sample();
  for (const auto& guess : prediction.top())
    absl::StrAppendFormat(&line, "\t%s %.1f%%", guess.label(), 100 * guess.probability());
  for (const auto& output : prediction.outputs())
    absl::StrAppend(&line, "\t", absl::StrJoin(output.values(), " "));
  return line;
}

// Outputs without a batch axis, such as a loss, belong to no one sample and are left out.
absl::Status PrintBatch(const Workload& workload, Range samples, const std::vector<Shape>& shapes,
                        std::span<const float> values, const ScoringOptions& options) {
  const v1::JobSpec& spec = workload.spec;
  const size_t scored =
      Catching([&] { return ScoredOutput(spec, workload.model, false); }).value_or(0);
  const std::vector<std::string> names = workload.model.output_names(false);
  const bool guesses =
      spec.loss() == "cross_entropy" && !options.raw_outputs &&
      (shapes[scored].size() == 2 || (shapes[scored].size() == 3 && spec.data().has_tokens()));
  for (int64_t i = 0; i < samples.size(); ++i) {
    v1::Prediction prediction;
    prediction.set_sample(Printable(workload.data.at(Phase::kPredict).NameOf(samples.first + i)));
    for (size_t index = 0, start = 0; index < shapes.size(); start += Volume(shapes[index++])) {
      const Shape& shape = shapes[index];
      if (shape.empty() || shape[0] != samples.size()) continue;
      const int64_t size = Volume(shape) / shape[0];
      const std::span<const float> own = values.subspan(start + i * size, size);
      if (guesses && index == scored) AddGuesses(own.last(shape.back()), workload, prediction);
      if (guesses) continue;
      v1::Prediction::Output& output = *prediction.add_outputs();
      output.set_name(Printable(names[index]));
      output.mutable_shape()->Add(shape.begin() + 1, shape.end());
      output.mutable_values()->Add(own.begin(), own.end());
    }
    std::cout << (options.json ? ToJson(prediction, JsonStyle::kOneLine) : InWords(prediction))
              << '\n';
  }
  return std::cout.flush() ? absl::OkStatus() : absl::CancelledError();
}

}  // namespace

absl::Status EvaluateModel(Device& device, const v1::JobSpec& spec, const ScoringOptions& options) {
  DDP_ASSIGN_OR_RETURN(const Workload workload,
                       Workload::LoadTrained(spec, options.weights, Phase::kTest, device.traits()));
  StepExecutor executor(device, workload);
  DDP_RETURN_IF_ERROR(Prepare(workload, executor));
  DDP_ASSIGN_OR_RETURN(const EvalMetrics score,
                       executor.Evaluate(Phase::kTest, [](Range) { return absl::OkStatus(); }));
  const v1::Evaluation scores = Describe(score, spec, workload.data.at(Phase::kTest).size());
  std::cout << (options.json
                    ? ToJson(scores, JsonStyle::kIndented)
                    : Count(scores.samples(), "sample") + ": " + DescribeEvaluation(scores, spec))
            << '\n';
  return absl::OkStatus();
}

absl::Status Predict(Device& device, const v1::JobSpec& spec, const ScoringOptions& options) {
  DDP_ASSIGN_OR_RETURN(
      const Workload workload,
      Workload::LoadTrained(spec, options.weights, Phase::kPredict, device.traits()));
  StepExecutor executor(device, workload);
  DDP_RETURN_IF_ERROR(Prepare(workload, executor));
  std::map<int64_t, std::vector<Shape>> shapes;  // By batch size.
  const auto print = [&](Range samples) -> absl::Status {
    std::vector<Shape>& known = shapes[samples.size()];
    if (known.empty()) {
      Graph graph = {.samples = samples.size()};
      for (const Tensor& output :
           Outputs(graph, workload.model, workload.data.at(Phase::kPredict), false))
        known.push_back(output.shape());
    }
    DDP_ASSIGN_OR_RETURN(const std::vector<float> values,
                         executor.ReadSums(Phase::kPredict, samples.size()));
    return PrintBatch(workload, samples, known, values, options);
  };
  const absl::Status status = executor.Evaluate(Phase::kPredict, print).status();
  return std::cout ? status : FlushOutput();
}

}  // namespace ddp::engine
