#pragma once

#include "worker/engine/onnx/record.h"

// Changes to an ONNX graph itself.
namespace ddp::engine {

void RemoveUnusedNodes(onnx::GraphProto& graph);
void RemoveUnusedInitializers(onnx::GraphProto& graph);

// PyTorch's older exporter stores equal parameters (say, two zero biases) once, and names the
// others through Identity nodes. They train apart, so each becomes an initializer again.
void SeparateMergedInitializers(onnx::GraphProto& graph, const Record& record);

// When a BatchNorm is called again, the newer exporter gives it the statistics as the call before
// has left them. Each call gets the stored ones instead, which shows that it tracks them.
void ReconnectStatistics(onnx::GraphProto& graph);

// Leaves other nodes alone, and a BatchNorm without running statistics too.
void SwitchBatchNormToInference(const onnx::GraphProto& graph, onnx::NodeProto& node);

// Gives the graph of model.eval(). ddpctl.export stores that as a function. In other files, dropout
// is switched off and BatchNorm takes its running statistics.
void SwitchToInference(onnx::ModelProto& model);

}  // namespace ddp::engine
