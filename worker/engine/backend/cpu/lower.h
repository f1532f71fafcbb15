#pragma once

#include <map>
#include <memory>

#include "worker/engine/backend/cpu/kernels/gemm.h"
#include "worker/engine/backend/cpu/program_builder.h"

// Lowering: choosing each node's kernel and layout, by its shape alone.

namespace ddp::engine::cpu {

using Lowering = void (*)(ProgramBuilder&, const Node&);

const std::map<Op, Lowering>& KernelTable();

std::unique_ptr<CpuProgram> Lower(const Graph& graph);

// Whether a node runs with the samples in the vector lanes.
bool UsesLanes(const Graph& graph, const Node& node);

// Whether a node computes in float32 whatever the precision. Narrow and depthwise layers would gain
// nothing from bfloat16, and Winograd's method gains more but needs the digits.
bool StaysFloat32(const Graph& graph, const Node& node);

inline bool IsDepthwise(const Window& window) {
  return window.groups > 1 && window.groups == window.in_channels &&
         window.groups == window.out_channels;
}

// The buffers of a node that multiplies each of `bands` by its second input, in `groups` parts.
struct GemmRoom {
  int scratch = kNoBuffer;
  int packed = kNoBuffer;
  int64_t packed_floats = 0;  // For each group.
};
GemmRoom RoomForGemm(ProgramBuilder& builder, const Node& node, const std::vector<Patches>& bands,
                     const Factor& factor, int64_t groups = 1);

void LowerConv(ProgramBuilder& builder, const Node& node);
void LowerConvInputGradient(ProgramBuilder& builder, const Node& node);
void LowerConvWeightGradient(ProgramBuilder& builder, const Node& node);
void LowerWideConv(ProgramBuilder& builder, const Node& node);
void LowerWideConvWeightGradient(ProgramBuilder& builder, const Node& node);

void LowerBatchNorm(ProgramBuilder& builder, const Node& node);
void LowerBatchNormGradient(ProgramBuilder& builder, const Node& node);

void LowerMatMul(ProgramBuilder& builder, const Node& node);
void LowerLinear(ProgramBuilder& builder, const Node& node);
void LowerLinearInputGradient(ProgramBuilder& builder, const Node& node);
void LowerLinearWeightGradient(ProgramBuilder& builder, const Node& node);

}  // namespace ddp::engine::cpu
