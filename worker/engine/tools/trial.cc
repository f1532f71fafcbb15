#include "worker/engine/tools/trial.h"

#include <fstream>
#include <future>
#include <iostream>

#include "common/base/text.h"
#include "common/os/files.h"
#include "worker/engine/backend/cpu/cpu_device.h"
#include "worker/engine/data/npy.h"
#include "worker/engine/graph/along_axes.h"
#include "worker/engine/graph/loss.h"
#include "worker/engine/graph/memory_plan.h"
#include "worker/engine/graph/passes.h"
#include "worker/engine/parallel/run_once.h"
#include "worker/engine/workload/objective.h"
#include "worker/engine/workload/stored_weights.h"

namespace ddp::engine {
namespace {

class Trial {
 public:
  Trial(const std::string& model_path, std::string folder)
      : folder_(std::move(folder)), model_(Must(Model::Load(model_path, {}))) {
    Must(model_.CheckSupported());
    if (!model_.warnings().empty()) Refuse(model_.warnings()[0]);
    Must(LoadWeights(folder_ + "/init.safetensors", model_));
    const v1::DataSpec plain;
    v1::DataFiles files;
    Request request = {.spec = plain, .labelled = false};
    for (const ModelInput& input : model_.inputs()) {
      files.add_inputs(absl::StrCat(folder_, "/input", files.inputs_size(), ".npy"));
      request.input_names.push_back(input.name);
    }
    data_ = Must(Dataset::Load(files, "the example", request, SlotsFor(model_), false));
  }

  void WriteOutputs(bool training) const {
    Graph graph = NewGraph();
    std::vector<Tensor> outputs = Outputs(graph, model_, data_, training);
    std::vector<Parameter> places;
    for (const std::string& name : model_.output_names(training)) {
      const int64_t offset = places.empty() ? 0 : places.back().range().end;
      places.push_back({.name = name, .shape = outputs[places.size()].shape(), .offset = offset});
    }
    const char* mode = training ? "training" : "evaluation";
    if (graph.random_streams > 0) std::cout << mode << '\n';
    FinishForward(graph, Flattened(outputs));
    Write(mode, places, Run(graph, model_.weights()));
  }

  // Of the sum of the outputs' products with the given factors, which lie behind the weights.
  void WriteGradients() const {
    Graph graph = NewGraph();
    std::vector<float> weights = model_.weights();
    const std::vector<Tensor> outputs = Outputs(graph, model_, data_, true);
    Tensor loss = 0;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].type != Element::kFloat || outputs[i].size() == 0) continue;
      const std::string path = absl::StrCat(folder_, "/factors", i, ".npy");
      const Array factors = ReadNpy(path, Must(Pages::MapFile(path)));
      if (factors.row_size() != outputs[i].size()) continue;  // The outputs will show that.
      const Value place = {factors.row_size(), Storage::kWeights, std::ssize(weights)};
      weights.resize(RoundUp(place.offset + place.size, kAlignment));
      factors.ReadRow(0, &weights[place.offset]);
      const Tensor product = outputs[i] * Tensor(graph, graph.AddValue(place),
                                                 Strided::Contiguous(outputs[i].shape()));
      loss = loss + Reshape(Sum(product, Sequence(product.rank())), {});
    }
    FinishWithGradients(graph, OwnLoss(loss, 1), model_.trained_size());
    std::vector<Parameter> changing = model_.parameters();
    std::erase_if(changing, [](const Parameter& each) { return each.frozen; });
    Write("gradients", changing, Run(graph, weights));
  }

 private:
  Graph NewGraph() const {
    return {
        .samples = data_.size(), .fixed_draw = kFixedDraw, .fused_attention = FusedAttention::kAny};
  }

  std::vector<float> Run(const Graph& graph, std::span<const float> weights) const {
    return RunOnce(*Must(OpenCpuDevice(1)), graph, weights, data_, Sequence(data_.size()));
  }

  void Write(const char* name, const std::vector<Parameter>& places,
             std::span<const float> values) const {
    const std::string path = absl::StrCat(folder_, "/", name, ".safetensors");
    std::ofstream file(path, std::ios::binary);  // Not worth a sync.
    Require((file << ToSafetensors(places, values, {})).flush().good(), "cannot write ", path, ".");
  }

  std::string folder_;
  Model model_;
  Dataset data_;
};

}  // namespace

absl::Status RunTrial(const std::string& model_path, const std::string& folder) {
  return Catching([&] {
    const Trial trial(model_path, folder);
    auto gradients = std::async(std::launch::async, &Trial::WriteGradients, &trial);
    for (const bool training : {true, false}) trial.WriteOutputs(training);
    gradients.get();
  });
}

}  // namespace ddp::engine
