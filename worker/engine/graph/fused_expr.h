#pragma once

#include <array>
#include <vector>

#include "worker/engine/graph/function.h"

namespace ddp::engine {

// A fused formula stays within these, and its gradient within the next three.
inline constexpr int kMaxFusedInputs = 6;
inline constexpr int kMaxFusedSteps = 24;
inline constexpr int kMaxExprInputs = 8;
inline constexpr int kMaxExprSteps = 320;
inline constexpr int kMaxRegisters = 96;

// Arithmetic on single numbers, which a kMap node applies to every element.
struct FusedExpr {
  struct Step {
    Fn fn = Fn::kConstant;
    std::array<int, 3> operands = {};  // Earlier steps.
    int tag = 0;                       // Which input, or which stream of random numbers.
    float constant = 0;
  };

  // These return a step's number, and reuse an equal step.
  int Add(const Step& step);
  int Add(Fn fn, int a, int b = 0, int c = 0) { return Add({fn, {a, b, c}}); }
  int Input(int index) { return Add({.fn = Fn::kInput, .tag = index}); }
  int Constant(float value) { return Add({.constant = value}); }

  // Appends `other`, with `inputs` as its inputs' steps. Returns where each of its steps went.
  std::vector<int> Inline(const FusedExpr& other, const std::vector<int>& inputs);

  // Drops what no result needs, and renumbers the inputs. Returns their old numbers.
  std::vector<int> Prune();

  // A register for each step. Inputs, constants and results keep theirs to the end.
  std::vector<int> Registers() const;

  std::vector<Step> steps;
  std::vector<int> results;
};

// The gradients of a formula with one result, for each input that is `wanted`; -1 as a result
// stands for zero. Its inputs are the original ones, the original result, and that one's gradient.
// It recomputes what lay between them, random numbers too, so none of that has to be stored.
FusedExpr GradientOf(const FusedExpr& forward, const std::vector<bool>& wanted);

}  // namespace ddp::engine
