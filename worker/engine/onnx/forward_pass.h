#pragma once

#include "worker/engine/onnx/model.h"

namespace ddp::engine {

// Appends one of the model's two ONNX graphs, for as many samples as `graph` has.
std::vector<Tensor> AppendForwardPass(const Model& model, const onnx::ModelProto& proto,
                                      bool training, const std::vector<Tensor>& inputs,
                                      Graph& graph);

}  // namespace ddp::engine
