#include "worker/engine/backend/cpu/kernels/gemm.h"
#include "worker/engine/backend/cpu/kernels/layout.h"
#include "worker/engine/backend/cpu/kernels/linear.h"
#include "worker/engine/backend/cpu/kernels/moves.h"
#include "worker/engine/backend/cpu/lower.h"

namespace ddp::engine::cpu {
namespace {

// y = x times the weight, plus the bias.
void Gemm(ProgramBuilder& builder, const Node& node, const Dense& dense, int bias) {
  const int weight = builder.In(node.inputs[1]);
  if (UsesLanes(builder.graph(), node)) {
    const int input = builder.In(node.inputs[0], Layout::kLanes);
    builder.Once([dense, groups = builder.groups(), relu = node.relu](
                     const Context&, const float* x, const float* w, const float* b,
                     float* y) { LinearForward(dense, groups, x, w, b, relu, y); },
                 input, weight, bias, builder.Out(node.outputs[0], Layout::kLanes));
    return;
  }
  const Patches rows = Patches::OfMatrix(dense.rows, dense.in, dense.in, dense.out);
  const Factor factor =
      dense.transposed ? Factor{dense.out, dense.out} : Factor{dense.out, 1, dense.in};
  const GemmRoom room = RoomForGemm(builder, node, {rows}, factor);
  const int input = builder.In(node.inputs[0], builder.OperandLayout());
  builder.Once(
      [rows, factor, relu = node.relu](const Context&, Elements x, const float* w,
                                       const float* packed, const float* b, float* scratch,
                                       Elements y) {
        MultiplyPatches(rows, x, factor, {w, packed}, {b, relu}, scratch, y);
      },
      input, weight, room.packed, bias, room.scratch,
      builder.Out(node.outputs[0], builder.StoredAs(node.outputs[0])));
}

// Where each of a view's matrices starts.
std::vector<int64_t> MatrixStarts(Strided view) {
  view.shape.resize(view.rank() - 2);
  return view.Offsets();
}

}  // namespace

GemmRoom RoomForGemm(ProgramBuilder& builder, const Node& node, const std::vector<Patches>& bands,
                     const Factor& factor, int64_t groups) {
  // Packing once a step does not pay if a call has so many rows that it hardly notices its own
  // packing, or if the copy is no smaller than the weights and would leave the cache.
  constexpr int64_t kManyRows = 1024;
  constexpr int64_t kCachedWeights = 512 * int64_t{1024};
  Patches all = {bands[0].columns};
  int64_t scratch = kGemmScratchFloats;
  for (const Patches& band : bands) {
    for (const Patches::Region& region : band.regions) all.regions.push_back({.runs = region.runs});
    if (builder.value(node.outputs[0]).narrow)
      scratch = std::max(scratch, NarrowGemmScratchFloats(band, factor));
  }
  GemmRoom room = {builder.CallScratch(scratch)};
  const bool narrow = builder.OperandLayout() == Layout::kNarrow;
  const int64_t size = builder.value(node.inputs[1]).size;
  if (bands[0].rows() >= kManyRows || (!narrow && size > kCachedWeights)) return room;
  room.packed_floats = PackedFloats(all, factor, narrow);
  room.packed = builder.Packed(
      node.inputs[1], groups * room.packed_floats,
      [=, each = size / groups](const float* weights, int part, int parts, float* packed) {
        for (int64_t group = 0; group < groups; ++group)
          PackFactor(all, factor, narrow, weights + group * each, part, parts,
                     packed + group * room.packed_floats);
      });
  return room;
}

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
  const int first = builder.In(node.inputs[0], builder.OperandLayout());
  const int second = builder.In(node.inputs[1], by_rows ? Layout::kRows : builder.OperandLayout());
  builder.Once(
      [=, lefts = MatrixStarts(a), rights = MatrixStarts(b)](const Context&, Elements x, Elements w,
                                                             float* scratch, float* y) {
        for (int64_t i = 0; i < std::ssize(lefts); ++i) {
          const Elements left = x + lefts[i];
          const Elements right = w + rights[i];
          float* out = y + i * rows * columns;
          by_rows ? MultiplyPatches(patches, left, factor, {right}, {}, scratch, out)
                  : CorrelatePatches(patches, right, left, rows, false, {}, scratch, out);
        }
      },
      first, second, builder.CallScratch(kGemmScratchFloats), builder.Out(node.outputs[0]));
}

void LowerLinear(ProgramBuilder& builder, const Node& node) {
  Gemm(builder, node, node.dense, builder.In(node.inputs[2]));
}

void LowerLinearInputGradient(ProgramBuilder& builder, const Node& node) {
  Gemm(builder, node, Reversed(node.dense), kNoBuffer);
}

void LowerLinearWeightGradient(ProgramBuilder& builder, const Node& node) {
  const Dense& dense = node.dense;
  const Layout layout = UsesLanes(builder.graph(), node) ? Layout::kLanes : builder.OperandLayout();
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
    builder.Once(
        [height, rows = Patches::OfMatrix(dense.rows, width, width, height),
         is_sum = builder.ClaimSum(node.outputs[0])](const Context& context, Elements a, Elements b,
                                                     float* scratch, float* dw) {
          CorrelatePatches(rows, b, a, height, false, is_sum ? context.siblings : Siblings(),
                           scratch, dw);
        },
        left, right, builder.CallScratch(kGemmScratchFloats), builder.Out(node.outputs[0]));
  }
  if (node.outputs[1] == kNoValue) return;
  builder.Once(
      [=](const Context&, Elements dy, float* db) {
        layout == Layout::kLanes ? SumSamples(groups, lanes * dense.out, dy, dense.out, db)
                                 : SumSlab({1, dense.rows, dense.out}, dy, db);
      },
      gradient, builder.Out(node.outputs[1]));
}

}  // namespace ddp::engine::cpu
