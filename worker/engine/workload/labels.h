#pragma once

#include "worker/engine/workload/workload.h"

// Whether the labels and the loss mean what the user meant. Errors are thrown as InputError.
namespace ddp::engine {

// Refuses labels that copy the input tokens, unless the job says whether to shift them.
void CheckShift(const v1::JobSpec& spec, const Model& model, const Dataset& data);

// About a training job. `output` is the one that the loss is taken of.
std::vector<std::string> LossWarnings(const Graph& graph, const v1::JobSpec& spec,
                                      const Model& model, const Dataset& data,
                                      const Tensor& output);

// The axis of `logits` that counts the classes, if labels of this shape fit them.
std::optional<int64_t> ChooseClassAxis(const Graph& graph, const v1::JobSpec& spec,
                                       const Tensor& logits, const Shape& labels);

}  // namespace ddp::engine
