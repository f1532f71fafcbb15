#include "worker/engine/graph/mask.h"

#include <algorithm>

namespace ddp::engine {
namespace {

// A number, or constants in the shape of the scores.
struct Operand {
  const float* numbers;
  Strided view;
};

// Where each operand's matrices begin. Those that all merely repeat come once.
std::vector<Shape> MatrixOffsets(const std::vector<Operand>& operands) {
  std::vector<Shape> offsets;
  for (const Operand& operand : operands) {
    Strided firsts = operand.view;
    for (int64_t axis = 0; axis < firsts.rank(); ++axis) {
      const auto repeats = [&](const Operand& each) { return each.view.strides[axis] == 0; };
      if (axis >= firsts.rank() - 2 || std::all_of(operands.begin(), operands.end(), repeats))
        firsts.shape[axis] = 1;
    }
    offsets.push_back(firsts.Offsets());
  }
  return offsets;
}

}  // namespace

Mask MaskOf(const Graph& graph, const Node& map, int scores, int64_t rows, int64_t columns,
            double scale) {
  const Shape& shape = map.views[scores].shape;
  const size_t rank = shape.size();
  const FusedExpr::Step& step = map.expr.steps[map.expr.results[0]];
  if (rank < 2 || shape[rank - 2] != rows || shape[rank - 1] != columns) return Mask::kOther;

  int place = 0;  // Of the scores among the function's operands.
  std::vector<Operand> others;
  for (int i = 0; i < OperandsOf(step.fn); ++i) {
    const FusedExpr::Step& operand = map.expr.steps[step.operands[i]];
    if (operand.fn == Fn::kConstant) {
      others.push_back({&operand.constant, {shape, Shape(rank)}});
    } else if (operand.fn == Fn::kInput && operand.tag == scores) {
      place = i;
    } else if (operand.fn == Fn::kInput &&
               graph.values[map.inputs[operand.tag]].storage == Storage::kConstants) {
      others.push_back(
          {&graph.constants[graph.values[map.inputs[operand.tag]].offset], map.views[operand.tag]});
    } else {
      return Mask::kOther;
    }
  }
  const bool adds = step.fn == Fn::kAdd && others.size() == 1;
  const bool selects = step.fn == Fn::kWhere && others.size() == 2 && place > 0;
  if (!adds && !selects) return Mask::kOther;

  bool none = true;
  bool causal = rows == columns;
  const std::vector<Shape> offsets = MatrixOffsets(others);
  for (size_t matrix = 0; matrix < offsets[0].size(); ++matrix) {
    for (int64_t row = 0; row < rows && (none || causal); ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        const auto number = [&](size_t i) {
          const Shape& strides = others[i].view.strides;
          return others[i]
              .numbers[offsets[i][matrix] + row * strides[rank - 2] + column * strides[rank - 1]];
        };
        const bool kept = adds ? number(0) == 0 : (number(0) != 0) == (place == 1);
        none &= kept;
        causal &= column <= row ? kept : !kept && number(others.size() - 1) * scale <= kHiddenScore;
      }
    }
  }
  return none ? Mask::kNone : causal ? Mask::kCausal : Mask::kOther;
}

}  // namespace ddp::engine
