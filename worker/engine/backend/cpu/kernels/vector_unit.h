#pragma once

#include <cstdint>
#include <string>

// The kernels for narrow layers put samples in the vector lanes. A micro-batch is cut into groups
// of Lanes() samples, and a tensor is stored as [group][feature][lane]. Every step is then a plain
// vector operation with a broadcast weight, for any channel count. Lanes past the last sample start
// as zeros and get a zero gradient, so they add nothing to any sum.

namespace ddp::engine::cpu {

// Every sum across lanes is taken as if vectors had this many, so that no bit depends on Lanes().
inline constexpr int64_t kWidestLanes = 16;

// Floats in a vector of the instruction set in use.
int64_t Lanes();

// "AVX-512", "AVX2", "SSE4", "NEON" or "scalar".
std::string InstructionSet();

// Switches to one that this CPU has, named as above in any case. Call it before any kernel.
bool UseInstructionSet(const std::string& name);

// Whether the processor has AVX-512's bfloat16 products, and rounds them as our own code does.
bool HasBfloat16Products();

// Makes the calling thread treat denormal numbers as zero; they are a hundred times slower.
void FlushDenormals();

}  // namespace ddp::engine::cpu
