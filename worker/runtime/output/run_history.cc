#include "worker/runtime/output/run_history.h"

#include <algorithm>
#include <charconv>

#include <nlohmann/json.hpp>

namespace ddp::runtime {
namespace {

double& ValueIn(RunHistory::Line& line, const std::string& name) {
  const auto found = std::ranges::find(line.values, name, &std::pair<std::string, double>::first);
  return found != line.values.end() ? found->second : line.values.emplace_back(name, 0).second;
}

}  // namespace

void RunHistory::BeginStep(int64_t step, int64_t epoch, int64_t step_samples, double weight) {
  EndStep();
  if (latest.epoch != epoch) epoch_loss = {};
  latest = {step, epoch, step_samples};
  latest_is_open = true;
  samples += step_samples;
  epoch_loss.weight += step_weight = weight;
}

void RunHistory::AddLoss(double mean, double total) {
  ValueIn(latest, "loss") += mean;
  epoch_loss.total += total;
  unreported.any = true;
  unreported.loss.total += total;
  if (std::exchange(unreported.step, latest.step) != latest.step)
    unreported.loss.weight += step_weight;
}

void RunHistory::Set(const std::string& name, double value) {
  if (latest_is_open) ValueIn(latest, name) = value;
}

void RunHistory::Log(const std::string& name, double value) {
  const bool is_ours = name == "step" || name == "epoch" || name == "samples" || name == "loss";
  Set(is_ours ? "logged_" + name : name, value);
  metrics[name] = value;
  unreported.any |= latest.step > 0;
}

void RunHistory::EndStep() {
  if (!std::exchange(latest_is_open, false)) return;
  nlohmann::ordered_json line = {
      {"step", latest.step}, {"epoch", latest.epoch}, {"samples", latest.samples}};
  for (const auto& [name, value] : latest.values) line[name] = value;  // NaN becomes null.
  lines += line.dump(-1, ' ', true) + "\n";
}

double WithShortestDigits(float value) {
  char digits[32];
  double wide = value;
  std::from_chars(digits, std::to_chars(digits, std::end(digits), value).ptr, wide);
  return wide;
}

}  // namespace ddp::runtime
