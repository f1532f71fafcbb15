#include "worker/engine/backend/cpu/kernels/gemm.h"
#include "worker/engine/backend/cpu/kernels/layout.h"
#include "worker/engine/backend/cpu/kernels/linear.h"
#include "worker/engine/backend/cpu/kernels/moves.h"
#include "worker/engine/backend/cpu/lower.h"

namespace ddp::engine::cpu {
namespace {

// y = x times the weight, plus the bias.
void Gemm(ProgramBuilder& builder, const Node& node, const Dense& dense, int bias) {
  const Layout layout = UsesLanes(builder.graph(), node) ? Layout::kLanes : Layout::kRows;
  const int input = builder.In(node.inputs[0], layout);
  const int weight = builder.In(node.inputs[1]);
  const int output = builder.Out(node.outputs[0], layout);
  if (layout == Layout::kLanes) {
    builder.Once([dense, groups = builder.groups(), relu = node.relu](
                     const Context&, const float* x, const float* w, const float* b,
                     float* y) { LinearForward(dense, groups, x, w, b, relu, y); },
                 input, weight, bias, output);
    return;
  }
  builder.Once(
      [rows = Patches::OfMatrix(dense.rows, dense.in, dense.in, dense.out),
       factor = dense.transposed ? Factor{dense.out, dense.out} : Factor{dense.out, 1, dense.in},
       relu = node.relu](const Context&, const float* x, const float* w, const float* b,
                         float* scratch, float* y) {
        MultiplyPatches(rows, x, factor, w, {b, relu}, scratch, y);
      },
      input, weight, bias, builder.CallScratch(kGemmScratchFloats), output);
}

// Where each of a view's matrices starts.
std::vector<int64_t> MatrixStarts(Strided view) {
  view.shape.resize(view.rank() - 2);
  return view.Offsets();
}

}  // namespace

void LowerMatMul(ProgramBuilder& builder, const Node& node) {
  const Strided& a = node.views[0];
  const Strided& b = node.views[1];
  const int64_t last = a.rank() - 1;
  const int64_t rows = a.shape[last - 1];
  const int64_t depth = a.shape[last];
  const int64_t columns = b.shape[last];
  const bool by_rows = a.HasRows();
  const Patches patches =
      by_rows ? Patches::OfMatrix(rows, depth, a.strides[last - 1], columns)
              : Patches::OfMatrix(depth, columns, b.strides[last - 1], a.strides[last]);
  const Factor factor =
      b.HasRows() ? Factor{columns, b.strides[last - 1]} : Factor{columns, 1, b.strides[last]};
  builder.OnNode(node,
                 [=, lefts = MatrixStarts(a), rights = MatrixStarts(b)](const Context&,
                                                                        float* const* buffers) {
                   for (int64_t i = 0; i < std::ssize(lefts); ++i) {
                     const float* left = buffers[0] + lefts[i];
                     const float* right = buffers[1] + rights[i];
                     float* out = buffers[2] + i * rows * columns;
                     by_rows ? MultiplyPatches(patches, left, factor, right, {}, buffers[3], out)
                             : CorrelatePatches(patches, right, left, rows, false, buffers[3], out);
                   }
                 },
                 {builder.CallScratch(kGemmScratchFloats)});
}

void LowerLinear(ProgramBuilder& builder, const Node& node) {
  Gemm(builder, node, node.dense, builder.In(node.inputs[2]));
}

void LowerLinearInputGradient(ProgramBuilder& builder, const Node& node) {
  Gemm(builder, node, Reversed(node.dense), kNoBuffer);
}

void LowerLinearWeightGradient(ProgramBuilder& builder, const Node& node) {
  const Dense& dense = node.dense;
  const Layout layout = UsesLanes(builder.graph(), node) ? Layout::kLanes : Layout::kRows;
  const int input = builder.In(node.inputs[0], layout);
  const int gradient = builder.In(node.inputs[1], layout);
  // The weight's gradient is the sum of left[sample][i] * right[sample][j].
  const auto [left, right] =
      dense.transposed ? std::pair(input, gradient) : std::pair(gradient, input);
  const int64_t height = dense.transposed ? dense.in : dense.out;
  const int64_t width = dense.transposed ? dense.out : dense.in;
  const int64_t groups = builder.groups();
  const int64_t lanes = builder.lanes();
  if (layout == Layout::kLanes) {
    const int64_t pitch = RoundUp(width, lanes);
    builder.Once(
        [=](const Context&, const float* a, const float* b, float* rows, float* dw) {
          for (int64_t group = 0; group < groups; ++group) {
            LanesToRows(b + group * lanes * width, lanes, width, pitch,
                        rows + group * lanes * pitch);
          }
          SumOuterProducts(dense.rows, a, height, rows, width, dw);
        },
        left, right, builder.GroupScratch(lanes * pitch), builder.Out(node.outputs[0]));
  } else {
    builder.Once([height, rows = Patches::OfMatrix(dense.rows, width, width, height)](
                     const Context&, const float* a, const float* b, float* scratch,
                     float* dw) { CorrelatePatches(rows, b, a, height, false, scratch, dw); },
                 left, right, builder.CallScratch(kGemmScratchFloats),
                 builder.Out(node.outputs[0]));
  }
  if (node.outputs[1] == kNoValue) return;
  builder.Once(
      [=](const Context&, const float* dy, float* db) {
        layout == Layout::kLanes ? SumSamples(groups, lanes * dense.out, dy, dense.out, db)
                                 : SumSlab({1, dense.rows, dense.out}, dy, db);
      },
      gradient, builder.Out(node.outputs[1]));
}

}  // namespace ddp::engine::cpu
