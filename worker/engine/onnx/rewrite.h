#pragma once

#include <onnx/onnx_pb.h>

// Changes to an ONNX graph itself.
namespace ddp::engine {

void RemoveUnusedNodes(onnx::GraphProto& graph);

// PyTorch's older exporter stores equal parameters (say, two zero biases) once, and names the
// others through Identity nodes. They train apart, so each becomes an initializer again.
void SeparateMergedInitializers(onnx::GraphProto& graph);

// Leaves other nodes alone, and a BatchNorm without running statistics too.
void SwitchBatchNormToInference(const onnx::GraphProto& graph, onnx::NodeProto& node);

// What model.eval() does: no dropout, and BatchNorm on its running statistics.
void SwitchToInference(onnx::GraphProto& graph);

}  // namespace ddp::engine
