#pragma once

#include "ddp/v1/job_spec.pb.h"
#include "worker/engine/data/dataset.h"
#include "worker/engine/onnx/model.h"

// Joins a job's data, model and loss into a graph. Errors are thrown as InputError.
namespace ddp::engine {

std::vector<Slot> SlotsFor(const Model& model);

// The model's outputs for graph.samples of these samples.
std::vector<Tensor> Outputs(Graph& graph, const Model& model, const Dataset& data, bool training);

// The output that the loss is taken of.
size_t ScoredOutput(const v1::JobSpec& spec, const Model& model, bool training);

// The BatchStats.
Tensor AppendLoss(Graph& graph, const v1::JobSpec& spec, const Model& model, const Dataset& data,
                  const std::vector<Tensor>& outputs, bool training);

// Refuses labels and indices for which the graph has no class or no entry.
void CheckValues(const Graph& graph, const v1::JobSpec& spec, const Model& model,
                 const Dataset& data);

}  // namespace ddp::engine
