// ONNX's own operator tests, from Debian's libonnx-testdata. DDP_TEST_DEVICE names another device
// than the CPU.

#include <cmath>

#include <absl/strings/match.h>

#include "common/os/files.h"
#include "tests/support/helpers.h"
#include "worker/engine/backend/open_device.h"
#include "worker/engine/graph/loss.h"
#include "worker/engine/graph/memory_plan.h"
#include "worker/engine/graph/passes.h"
#include "worker/engine/onnx/importer.h"
#include "worker/engine/onnx/tensors.h"
#include "worker/engine/parallel/run_once.h"

namespace ddp::engine {
namespace {

constexpr char kFolder[] = "/usr/share/libonnx-testdata/data/node/";

template <typename Message>
Message Read(const std::string& path) {
  Message message;
  EXPECT_TRUE(message.ParseFromString(ReadFile(path, 1 << 28).value())) << path;
  return message;
}

bool HasOurTypes(const onnx::GraphProto& graph) {
  const auto ours = [](const onnx::ValueInfoProto& value) {
    return Catching([&] { return ElementOf(value.type().tensor_type().elem_type(), ""); }).ok();
  };
  return std::all_of(graph.input().begin(), graph.input().end(), ours) &&
         std::all_of(graph.output().begin(), graph.output().end(), ours);
}

class NodeTest {
 public:
  NodeTest(const std::string& folder, onnx::ModelProto model) : model_(std::move(model)) {
    const auto tensor = [&](const char* kind, int i) {
      return ReadConstant(
          Read<onnx::TensorProto>(absl::StrCat(folder, "/test_data_set_0/", kind, i, ".pb")));
    };
    for (int i = 0; i < model_.graph().input_size(); ++i) inputs_.push_back(tensor("input_", i));
    for (int i = 0; i < model_.graph().output_size(); ++i)
      expected_.push_back(tensor("output_", i));
  }

  // Twice: with all inputs known, which tests folding, and with as few as the operator allows.
  void Run(Device& device) {
    std::vector<bool> on_device(inputs_.size());
    Check(device, on_device);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      on_device[i] = inputs_[i].size() > 0;
      Graph graph = {.samples = 1};
      std::vector<float> weights;
      const absl::Status status = Catching([&] { Import(graph, on_device, weights); });
      if (absl::StrContains(status.message(), "must be a constant")) on_device[i] = false;
    }
    Check(device, on_device);
  }

 private:
  Tensors Import(Graph& graph, const std::vector<bool>& on_device,
                 std::vector<float>& weights) const {
    Importer importer(graph, model_);
    for (int i = 0; i < std::ssize(inputs_); ++i) {
      Tensor input = inputs_[i];
      if (on_device[i]) {
        const ValueId id =
            graph.AddValue({std::ssize(*input.known), Storage::kWeights, std::ssize(weights)});
        weights.insert(weights.end(), input.known->begin(), input.known->end());
        weights.resize(RoundUp(std::ssize(weights), kAlignment));
        input.known = nullptr, input.graph = &graph, input.value = id;
      }
      importer.Define(model_.graph().input(i).name(), input);
    }
    return importer.Run(nullptr);
  }

  void Check(Device& device, const std::vector<bool>& on_device) const {
    Graph graph = {.samples = 1};
    std::vector<float> weights;
    Tensors outputs = Import(graph, on_device, weights);
    for (size_t i = 0; i < outputs.size(); ++i) {
      ASSERT_EQ(outputs[i].shape(), expected_[i].shape()) << "output " << i;
    }
    FinishForward(graph, Flattened(outputs));
    const std::vector<float> actual = RunOnce(device, graph, weights, Table{1}, Shape{0});
    size_t at = 0;
    for (const Tensor& expected : expected_) {
      for (const double number : expected.Numbers()) {
        // ONNX's own tolerances, but for an absolute one of 1e-6 in place of 1e-7.
        const bool close = actual[at] == number || (std::isnan(actual[at]) && std::isnan(number)) ||
                           std::abs(actual[at] - number) < 1e-6 + 1e-3 * std::abs(number);
        ASSERT_TRUE(close) << "value " << at << " is " << actual[at] << ", not " << number;
        ++at;
      }
    }
  }

  onnx::ModelProto model_;
  Tensors inputs_;
  Tensors expected_;
};

// These hold what NumPy's generator drew, which no other can draw again.
bool IsRandom(const std::string& name) {
  return name.starts_with("test_bernoulli") ||
         (name.starts_with("test_training_dropout") && !absl::StrContains(name, "zero_ratio"));
}

TEST(OnnxNodes, EveryTestOfOurOperatorsAndTypesPasses) {
  const char* chosen = std::getenv("DDP_TEST_DEVICE");
  const auto device = OpenDevice(chosen == nullptr ? "cpu:1" : chosen).value();
  int count = 0;
  for (const std::string& name : ListFolder(kFolder)) {
    const auto model = Read<onnx::ModelProto>(kFolder + name + "/model.onnx");
    if (!UnsupportedOperators(model.graph()).empty() || !HasOurTypes(model.graph()) ||
        IsRandom(name))
      continue;
    SCOPED_TRACE(name);
    const absl::Status status = Catching([&] { NodeTest(kFolder + name, model).Run(*device); });
    EXPECT_TRUE(status.ok()) << status.message();
    ++count;
  }
  std::cout << count << " node tests ran\n";
  EXPECT_GT(count, 500) << "install libonnx-testdata";
}

TEST(OnnxNodes, TheManualListsEveryOperator) {
  const std::string manual = ReadFile(DDP_SOURCE_FOLDER "/docs/operators.md", 1 << 20).value();
  for (const std::string& name : SupportedOperators())
    EXPECT_THAT(manual, HasSubstr("`" + name + "`"));
}

}  // namespace
}  // namespace ddp::engine
