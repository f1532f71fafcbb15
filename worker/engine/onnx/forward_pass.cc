#include "worker/engine/onnx/forward_pass.h"

#include "worker/engine/onnx/rebatch.h"

namespace ddp::engine {
namespace {

constexpr int64_t kMaxChunkedNodes = 400'000;

// One forward pass of a model into a graph.
class Pass {
 public:
  Pass(const Model& model, const onnx::ModelProto& proto, bool training, Graph& graph)
      : model_(model), proto_(proto), training_(training), graph_(graph) {
    for (const Parameter& parameter : model.parameters()) {
      const ValueId id =
          graph.AddValue({Volume(parameter.shape), Storage::kWeights, parameter.offset});
      weights_.emplace_back(graph, id, parameter.layout());
    }
  }

  Tensors Run(const Tensors& inputs) {
    const int64_t exported = model_.inputs()[0].shape[0];
    if (exported < 0 || exported == graph_.samples) return Import(inputs, nullptr);
    Rebatcher rebatcher(exported);
    const absl::Status probed = Catching([&] { Probe(inputs, rebatcher); });
    if (probed.ok()) {
      rebatcher.EndProbe(graph_.samples);
      return Import(inputs, &rebatcher);
    }
    const bool separable = !(training_ && model_.has_batch_norm());
    Tensors outputs = InChunks(inputs, exported);
    Require(separable && !outputs.empty(), "its batch size of ", exported, " is baked in, and ",
            probed.message(), " Export it with a dynamic batch size, as ddpctl.export does.");
    return outputs;
  }

 private:
  Tensors Import(const Tensors& inputs, Rebatcher* rebatcher) {
    Importer importer(graph_, proto_);
    for (size_t i = 0; i < weights_.size(); ++i) {
      const Parameter& parameter = model_.parameters()[i];
      importer.Define(parameter.name, weights_[i]);
      if (training_ && parameter.statistic && !parameter.frozen) importer.Track(parameter.name);
    }
    for (size_t i = 0; i < inputs.size(); ++i) importer.Define(model_.inputs()[i].name, inputs[i]);
    return importer.Run(rebatcher);
  }

  void Probe(const Tensors& inputs, Rebatcher& rebatcher) const {
    Graph probe = {.samples = Rebatcher::kProbeSamples};
    Tensors stand_ins;
    for (const Tensor& input : inputs)
      stand_ins.push_back(
          Load(probe, 0, {input.shape().begin() + 1, input.shape().end()}, input.type));
    for (const Tensor& output :
         Pass(model_, proto_, training_, probe).Import(stand_ins, &rebatcher)) {
      Require(output.size() == 1 || output.shape()[0] == probe.samples,
              "its output does not begin with the batch.");
    }
  }

  // Slower, but right for any graph whose samples do not meet: it runs as exported, on a few
  // samples at a time. The last sample fills up the last chunk. Empty if an output has no batch.
  Tensors InChunks(const Tensors& inputs, int64_t chunk) {
    Require(
        graph_.samples / chunk * proto_.graph().node_size() <= kMaxChunkedNodes && chunk < 1 << 16,
        "its baked-in batch size of ", chunk, " is too far from micro_batch.");
    std::vector<Tensors> parts(proto_.graph().output_size());
    for (int64_t first = 0; first < graph_.samples; first += chunk) {
      Shape rows = Sequence(chunk);
      for (int64_t& row : rows) row = std::min(first + row, graph_.samples - 1);
      Tensors some;
      for (const Tensor& input : inputs) {
        some.push_back(Gather(input, 0, Tensor::List(rows)));
        some.back().field = input.field;
      }
      const Tensors outputs = Import(some, nullptr);
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (outputs[i].rank() == 0 || outputs[i].shape()[0] != chunk) return {};
        parts[i].push_back(Slice(outputs[i], 0, 0, std::min(chunk, graph_.samples - first)));
      }
    }
    Tensors outputs;
    for (const Tensors& part : parts) outputs.push_back(Concat(part, 0));
    return outputs;
  }

  const Model& model_;
  const onnx::ModelProto& proto_;
  bool training_;
  Graph& graph_;
  Tensors weights_;
};

}  // namespace

std::vector<Tensor> AppendForwardPass(const Model& model, const onnx::ModelProto& proto,
                                      bool training, const std::vector<Tensor>& inputs,
                                      Graph& graph) {
  return Pass(model, proto, training, graph).Run(inputs);
}

}  // namespace ddp::engine
