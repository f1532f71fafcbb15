#include "worker/engine/tools/self_test.h"

#include <cmath>
#include <set>

#include <absl/strings/str_format.h>

#include "worker/engine/backend/cpu/cpu_device.h"
#include "worker/engine/tools/test_training.h"

namespace ddp::engine {
namespace {

// The largest relative error in the loss, or in any one parameter's change. NaN if there is one.
double Disagreement(const TestNetwork& start, const Trained& expected, const Trained& actual) {
  double worst = std::abs(actual.stats.loss / expected.stats.loss - 1);
  for (const Parameter& each : start.parameters) {
    const Range parameter = each.range();
    double error = 0;
    double change = 0;
    for (int64_t i = parameter.first; i < parameter.end; ++i) {
      const double wrong = actual.weights[i] - expected.weights[i];
      const double moved = expected.weights[i] - start.weights[i];
      error += wrong * wrong;
      change += moved * moved;
    }
    if (const double relative = std::sqrt(error / change); relative > worst || std::isnan(relative))
      worst = relative;
  }
  return worst;
}

absl::Status Check(Device& device, Device& cpu, const TestCase& test, std::ostream& report) {
  // Rounding can move a maximum or a ReLU's edge, which changes a gradient by more than it rounds.
  constexpr std::tuple<Precision, const char*, double> kTolerances[] = {
      {Precision::kFp32, "fp32", 2e-4},
      {Precision::kTf32, "tf32", 0.1},
      {Precision::kBf16, "bf16", 0.25}};
  DDP_ASSIGN_OR_RETURN(const Trained expected, TrainTestCase(cpu, test, Precision::kFp32, 1));
  for (const auto& [precision, name, tolerance] : kTolerances) {
    DDP_ASSIGN_OR_RETURN(
        const Trained actual,
        Within(name, TrainTestCase(device, test, precision, device.traits().streams)));
    DDP_ASSIGN_OR_RETURN(const Trained again,
                         Within(name, TrainTestCase(device, test, precision, 1)));
    const double error = Disagreement(BuildNetwork(test, 1, precision), expected, actual);
    report << absl::StrFormat("%-17s %s  relative error %.1e (limit %.1e)\n", test.name, name,
                              error, tolerance);
    if (!(error <= tolerance) || (precision == Precision::kFp32 &&
                                  (actual.stats.correct != expected.stats.correct ||
                                   actual.stats.within_top_k != expected.stats.within_top_k))) {
      return absl::DataLossError(absl::StrCat(name, " differs from the CPU by ", error,
                                              ". Check the GPU's errors with nvidia-smi -q."));
    }
    if (actual.weights != again.weights)
      return absl::DataLossError(
          absl::StrCat(name, " gives other bits on one stream than on several."));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SelfTest(Device& device, std::ostream& report) {
  DDP_ASSIGN_OR_RETURN(const auto cpu, OpenCpuDevice(1));
  std::set<Op> covered;
  for (const TestCase& test : TestCases()) {
    DDP_RETURN_IF_ERROR(Within(test.name, Check(device, *cpu, test, report)));
    const TestNetwork network =
        BuildNetwork(test, test.split.micro_batch, Precision::kBf16, FusedAttention::kCudnn);
    for (const Node& node : network.graph.nodes) covered.insert(node.op);
  }
  if (std::ssize(covered) < static_cast<int>(Op::kCount))
    return absl::InternalError("the self-test misses an operator");
  return absl::OkStatus();
}

}  // namespace ddp::engine
