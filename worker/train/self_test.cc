#include "worker/train/self_test.h"

#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include <absl/strings/str_format.h>

#include "worker/cpu/cpu_device.h"
#include "worker/graph/memory_plan.h"
#include "worker/graph/passes.h"
#include "worker/train/step_script.h"

namespace ddp {
namespace {

constexpr BatchSplit kSplit = {.samples = 19, .micro_batch = 7};

Axis Sliding(int64_t kernel, int64_t stride = 1, int64_t pad = 0, int64_t dilation = 1) {
  return {.kernel = kernel,
          .stride = stride,
          .dilation = dilation,
          .pad_before = pad,
          .pad_after = pad};
}

// Builds a network layer by layer, with seeded weights.
class Network {
 public:
  Network(int64_t samples, Shape input) : shape_(std::move(input)) {
    graph_.samples = samples;
    Append({.op = Op::kLoadSamples});
  }

  Network& Conv(int64_t channels, Axis rows, Axis columns, bool bias = true, int64_t groups = 1) {
    const Window window = Slide(channels, groups, rows, columns);
    const ValueId weight = Weight(window.weights(), window.weights() / channels);
    return Append({.op = Op::kConv,
                   .inputs = {last(), weight, bias ? Weight(channels, 16) : kNoValue},
                   .window = window});
  }

  Network& Pool(Axis rows, Axis columns) {
    return Append(
        {.op = Op::kMaxPool, .inputs = {last()}, .window = Slide(shape_[0], 1, rows, columns)}, 2);
  }

  Network& Linear(int64_t out, bool bias = true, bool transposed = false) {
    const Dense dense = {Volume(std::exchange(shape_, {out})), out, transposed};
    const ValueId weight = Weight(dense.in * out, dense.in);
    return Append({.op = Op::kLinear,
                   .inputs = {last(), weight, bias ? Weight(out, 16) : kNoValue},
                   .dense = dense});
  }

  Network& Relu() { return Append({.op = Op::kRelu, .inputs = {last()}}); }

  // x + relu(x), whose ReLU cannot be fused.
  Network& Skip() {
    const ValueId before = last();
    Relu();
    return Append({.op = Op::kAdd, .inputs = {before, last()}});
  }

  Graph Training(Precision precision) const {
    Graph graph = graph_;
    graph.precision = precision;
    FuseRelus(graph);
    AppendLossAndGradients(graph, std::ssize(weights));
    return graph;
  }

  int64_t outputs() const { return Volume(shape_); }

  std::vector<float> weights;
  std::vector<Range> parameters;

 private:
  ValueId last() const { return graph_.logits; }

  Window Slide(int64_t channels, int64_t groups, Axis rows, Axis columns) {
    rows.in = shape_[1];
    columns.in = shape_[2];
    for (Axis* axis : {&rows, &columns})
      axis->out = (axis->padded() - axis->reach()) / axis->stride + 1;
    return {std::exchange(shape_, {channels, rows.out, columns.out})[0], channels, groups, rows,
            columns};
  }

  ValueId Weight(int64_t size, int64_t fan_in) {
    const int64_t offset = std::ssize(weights);
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (int64_t i = 0; i < size; ++i)
      weights.push_back(uniform(random_) / std::sqrt(static_cast<float>(fan_in)));
    weights.resize(RoundUp(offset + size, kAlignment));
    parameters.push_back({offset, offset + size});
    return graph_.AddValue({size, false, Storage::kWeights, offset});
  }

  Network& Append(Node node, int outputs = 1) {
    for (int i = 0; i < outputs; ++i)
      node.outputs.push_back(graph_.AddValue({.size = Volume(shape_)}));
    graph_.logits = graph_.nodes.emplace_back(std::move(node)).outputs[0];
    return *this;
  }

  Graph graph_;
  Shape shape_;
  std::mt19937 random_{1};
};

struct Case {
  const char* name;
  Shape input;
  bool bytes;
  void (*layers)(Network&);

  Network Build(int64_t samples) const {
    Network network(samples, input);
    layers(network);
    return network;
  }
};

std::vector<Case> Cases() {
  return {
      {"linear",
       {37},
       false,
       [](Network& n) { n.Linear(19).Relu().Linear(21, false, true).Relu().Linear(301); }},
      {"convolution",
       {3, 11, 9},
       true,
       [](Network& n) {
         n.Conv(6, Sliding(3, 2, 1), Sliding(2))
             .Relu()
             .Conv(5, Sliding(2), Sliding(3, 1, 2, 2))
             .Relu()
             .Linear(3);
       }},
      {"wide convolution",
       {16, 5, 4},
       false,
       [](Network& n) {
         n.Conv(24, Sliding(3, 1, 1), Sliding(1), false)
             .Skip()
             .Conv(18, Sliding(2), Sliding(2), true, 3)
             .Linear(2);
       }},
      {"pooling",
       {2, 9, 7},
       true,
       [](Network& n) {
         n.Conv(3, Sliding(2), Sliding(1))
             .Pool(Sliding(3, 2, 1), Sliding(2, 1, 1, 2))
             .Relu()
             .Pool(Sliding(2, 2), Sliding(2, 2))
             .Linear(5);
       }},
  };
}

absl::StatusOr<Dataset> RandomData(const Case& test) {
  std::mt19937 random(2);
  Dataset data = {.sample_shape = test.input, .is_bytes = test.bytes, .mean = {}, .deviation = {}};
  DDP_ASSIGN_OR_RETURN(data.inputs, Pages::Allocate(kSplit.samples * data.sample_bytes()));
  for (int64_t i = 0; i < kSplit.samples * Volume(test.input); ++i) {
    if (test.bytes) {
      data.inputs.as<uint8_t>()[i] = random() % 256;
    } else {
      data.inputs.as<float>()[i] = std::uniform_real_distribution<float>()(random);
    }
  }
  const int64_t classes = test.Build(1).outputs();
  for (int64_t i = 0; i < kSplit.samples; ++i)
    data.labels.push_back(static_cast<int32_t>(random() % classes));
  for (int64_t channel = 0; channel < test.input[0]; ++channel) {
    data.mean.push_back(0.4F + static_cast<float>(channel % 3) / 10);
    data.deviation.push_back(0.3F + static_cast<float>(channel % 2) / 10);
  }
  return data;
}

struct Trained {
  std::vector<float> weights;
  Totals totals;
};

absl::StatusOr<Trained> Train(Device& device, const Case& test, const Dataset& data,
                              Precision precision, int streams) {
  const Network network = test.Build(1);
  const int64_t size = std::ssize(network.weights);
  DDP_ASSIGN_OR_RETURN(const auto feed, device.OpenFeed(data, kSplit.samples));
  StepRecipe recipe = {
      .split = kSplit,
      .shares = {{0, kSplit.pieces()}},
      .streams = streams,
      .feed = feed.get(),
      .stages = CutIntoStages(network.Training(precision), size + kTotalsSize),
      .scratch = 2 * size,
      .update = SgdUpdate{.velocity = size, .count = size, .options = {0.01F, 0.9F, 0.01F, true}}};
  std::vector<std::unique_ptr<Program>> programs;
  for (const int64_t samples : {kSplit.micro_batch, kSplit.samples % kSplit.micro_batch}) {
    DDP_ASSIGN_OR_RETURN(programs.emplace_back(),
                         device.Compile(test.Build(samples).Training(precision)));
    recipe.programs[samples] = programs.back().get();
  }
  const Script script = BuildStepScript(recipe);
  DDP_RETURN_IF_ERROR(device.Reserve(script.end));
  DDP_RETURN_IF_ERROR(device.Write(0, network.weights));
  DDP_ASSIGN_OR_RETURN(const auto routine, device.Record(script));

  Trained trained = {std::vector<float>(size)};
  std::vector<int64_t> samples(kSplit.samples);
  std::iota(samples.rbegin(), samples.rend(), 0);
  for (int step = 0; step < 2; ++step) {
    DDP_RETURN_IF_ERROR(routine->Launch(samples));
    DDP_ASSIGN_OR_RETURN(trained.totals, device.Collect());
  }
  DDP_RETURN_IF_ERROR(device.Read(0, trained.weights));
  return trained;
}

// The largest relative error in the loss, or in any one parameter's change. NaN if there is one.
double Disagreement(const Network& start, const Trained& expected, const Trained& actual) {
  double worst = std::abs(actual.totals.loss / expected.totals.loss - 1);
  for (const Range parameter : start.parameters) {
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

absl::Status Check(Device& device, Device& cpu, const Case& test, std::ostream& report) {
  // Rounding can move a maximum or a ReLU's edge, which changes a gradient by more than it rounds.
  constexpr std::tuple<Precision, const char*, double> kTolerances[] = {
      {Precision::kFp32, "fp32", 2e-4},
      {Precision::kTf32, "tf32", 0.1},
      {Precision::kBf16, "bf16", 0.25}};
  DDP_ASSIGN_OR_RETURN(const Dataset data, RandomData(test));
  DDP_ASSIGN_OR_RETURN(const Trained expected, Train(cpu, test, data, Precision::kFp32, 1));
  for (const auto& [precision, name, tolerance] : kTolerances) {
    DDP_ASSIGN_OR_RETURN(const Trained actual, Within(name, Train(device, test, data, precision,
                                                                  device.traits().streams)));
    DDP_ASSIGN_OR_RETURN(const Trained again,
                         Within(name, Train(device, test, data, precision, 1)));
    const double error = Disagreement(test.Build(1), expected, actual);
    report << absl::StrFormat("%-17s %s  relative error %.1e (limit %.1e)\n", test.name, name,
                              error, tolerance);
    if (!(error <= tolerance) ||
        (precision == Precision::kFp32 && actual.totals.correct != expected.totals.correct)) {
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
  for (const Case& test : Cases()) {
    DDP_RETURN_IF_ERROR(Within(test.name, Check(device, *cpu, test, report)));
    for (const Node& node : test.Build(1).Training(Precision::kFp32).nodes) covered.insert(node.op);
  }
  if (std::ssize(covered) < static_cast<int>(Op::kCount))
    return absl::InternalError("the self-test misses an operator");
  return absl::OkStatus();
}

}  // namespace ddp
