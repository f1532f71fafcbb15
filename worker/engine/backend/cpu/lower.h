#pragma once

#include <map>
#include <memory>

#include "worker/engine/backend/cpu/program_builder.h"

// Lowering: choosing each node's kernel and layout, by its shape alone.

namespace ddp::engine::cpu {

using Lowering = void (*)(ProgramBuilder&, const Node&);

const std::map<Op, Lowering>& KernelTable();

std::unique_ptr<CpuProgram> Lower(const Graph& graph);

// Whether a node runs with the samples in the vector lanes.
bool UsesLanes(const Graph& graph, const Node& node);

inline bool IsDepthwise(const Window& window) {
  return window.groups > 1 && window.groups == window.in_channels &&
         window.groups == window.out_channels;
}

void LowerConv(ProgramBuilder& builder, const Node& node);
void LowerConvInputGradient(ProgramBuilder& builder, const Node& node);
void LowerConvWeightGradient(ProgramBuilder& builder, const Node& node);

void LowerBatchNorm(ProgramBuilder& builder, const Node& node);
void LowerBatchNormGradient(ProgramBuilder& builder, const Node& node);

void LowerMatMul(ProgramBuilder& builder, const Node& node);
void LowerLinear(ProgramBuilder& builder, const Node& node);
void LowerLinearInputGradient(ProgramBuilder& builder, const Node& node);
void LowerLinearWeightGradient(ProgramBuilder& builder, const Node& node);

}  // namespace ddp::engine::cpu
