#pragma once

#include <array>
#include <vector>

#include "worker/graph/function.h"

namespace ddp {

// A fused formula stays within these, and its gradient within the next three.
inline constexpr int kMostFusedInputs = 6;
inline constexpr int kMostFusedSteps = 24;
inline constexpr int kMostFormulaInputs = 8;
inline constexpr int kMostFormulaSteps = 224;
inline constexpr int kMostRegisters = 96;

// Arithmetic on single numbers, which a kMap node applies to every element.
struct Formula {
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
  std::vector<int> Inline(const Formula& other, const std::vector<int>& inputs);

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
Formula GradientOf(const Formula& forward, const std::vector<bool>& wanted);

}  // namespace ddp
