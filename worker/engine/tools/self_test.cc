#include "worker/engine/tools/self_test.h"

#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include <absl/strings/str_format.h>

#include "worker/engine/backend/cpu/cpu_device.h"
#include "worker/engine/parallel/step_builder.h"
#include "worker/engine/tools/self_test_cases.h"

namespace ddp::engine {
namespace {

struct RandomData {
  explicit RandomData(const TestCase& test)
      : floats(test.split.samples * Volume(test.input)), bytes(floats.size()) {
    std::mt19937 random(2);
    for (float& value : floats) value = std::uniform_real_distribution<float>()(random);
    for (uint8_t& value : bytes) value = random() % 256;
    for (int64_t i = 0; i < test.split.samples; ++i)
      labels.push_back(i == 3 ? -100 : static_cast<float>(random() % kTestClasses));
    Column inputs = {test.bytes ? std::as_bytes(std::span(bytes)).data()
                                : std::as_bytes(std::span(floats)).data(),
                     Volume(test.input),
                     test.bytes,
                     test.bytes ? 255.0F : 1.0F,
                     {},
                     {}};
    for (int64_t channel = 0; channel < test.input[0]; ++channel) {
      inputs.mean.push_back(0.4F + static_cast<float>(channel % 3) / 10);
      inputs.deviation.push_back(0.3F + static_cast<float>(channel % 2) / 10);
    }
    table = {
        test.split.samples, false, {inputs, {std::as_bytes(std::span(labels)).data(), 1, false}}};
  }

  std::vector<float> floats;
  std::vector<uint8_t> bytes;
  std::vector<float> labels;
  Table table;
};

// A large epsilon keeps Adam from blowing up the rounding of a gradient near 0.
Update UpdateFor(const TestCase& test, const TestNetwork& network) {
  const int64_t size = std::ssize(network.weights);
  auto chunks = std::make_shared<std::vector<UpdateChunk>>();
  for (const Parameter& parameter : network.parameters) {
    for (int64_t i = 0; i < DivideUp(parameter.range().size(), kChunkFloats); ++i) {
      const Range piece = Piece(parameter.range(), kChunkFloats, i);
      chunks->push_back({piece.first, static_cast<int32_t>(piece.size()), 0.1F, 0.01F,
                         parameter.statistic ? 1 : 0});
    }
  }
  return {{},
          FloatPtr() + size,
          FloatPtr() + 2 * size,
          {},
          {test.optimizer, 1, 0.9F, 0.1F, 0.99F, 0.01F, 0.1F, test.bytes ? 0.2F : 0},
          chunks};
}

struct Trained {
  std::vector<float> weights;
  BatchStats stats;
};

absl::StatusOr<Trained> Train(Device& device, const TestCase& test, const Table& data,
                              Precision precision, int streams) {
  const TestNetwork network = BuildNetwork(test, 1, precision);
  const int64_t size = std::ssize(network.weights);
  DDP_ASSIGN_OR_RETURN(const auto feed, device.OpenFeed(data, test.split.samples));
  StepRecipe recipe = {.split = test.split,
                       .shares = {{0, test.split.micro_batches()}},
                       .streams = streams,
                       .feed = feed.get(),
                       .buckets = {{0, size + kStatsSize}},
                       .scratch = (FloatPtr() + 3 * size).address(),
                       .update = UpdateFor(test, network)};
  const bool fuses = precision == Precision::kBf16 && device.traits().has_fused_attention;
  std::vector<std::unique_ptr<Program>> programs;
  for (const int64_t samples :
       {test.split.micro_batch, test.split.samples % test.split.micro_batch}) {
    DDP_ASSIGN_OR_RETURN(programs.emplace_back(),
                         device.Compile(BuildNetwork(test, samples, precision, fuses).graph));
    recipe.programs[samples] = programs.back().get();
  }
  const CommandList list = BuildStep(recipe);
  DDP_RETURN_IF_ERROR(device.Reserve(list.end));
  DDP_RETURN_IF_ERROR(device.Write(FloatPtr(), network.weights));
  DDP_ASSIGN_OR_RETURN(const auto executable, device.Record(list));

  Trained trained = {std::vector<float>(size)};
  std::vector<int64_t> samples(test.split.samples);
  std::iota(samples.rbegin(), samples.rend(), 0);
  for (uint32_t step = 0; step < 2; ++step) {
    DDP_RETURN_IF_ERROR(executable->Launch(samples, {{step, 7}, 0.5F, 0.4F, 0.3F}));
    DDP_ASSIGN_OR_RETURN(trained.stats, device.Collect());
  }
  DDP_RETURN_IF_ERROR(device.Read(FloatPtr(), trained.weights));
  return trained;
}

// The largest relative error in the loss, or in any one parameter's change. NaN if there is one.
double Disagreement(const TestNetwork& start, const Trained& expected, const Trained& actual) {
  double worst = std::abs(actual.stats.loss / expected.stats.loss - 1);
  for (const Parameter& each : start.parameters) {
    const Range parameter = each.range();
    double error = 0;
    double change = 0;
    for (int64_t i = parameter.first; i < parameter.end; ++i) {
      error += std::pow(actual.weights[i] - expected.weights[i], 2);
      change += std::pow(expected.weights[i] - start.weights[i], 2);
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
  const RandomData random(test);
  const Table& data = random.table;
  DDP_ASSIGN_OR_RETURN(const Trained expected, Train(cpu, test, data, Precision::kFp32, 1));
  for (const auto& [precision, name, tolerance] : kTolerances) {
    DDP_ASSIGN_OR_RETURN(const Trained actual, Within(name, Train(device, test, data, precision,
                                                                  device.traits().streams)));
    DDP_ASSIGN_OR_RETURN(const Trained again,
                         Within(name, Train(device, test, data, precision, 1)));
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
    const TestNetwork network = BuildNetwork(test, test.split.micro_batch, Precision::kBf16, true);
    for (const Node& node : network.graph.nodes) covered.insert(node.op);
  }
  if (std::ssize(covered) < static_cast<int>(Op::kCount))
    return absl::InternalError("the self-test misses an operator");
  return absl::OkStatus();
}

}  // namespace ddp::engine
