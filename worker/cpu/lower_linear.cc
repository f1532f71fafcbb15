#include "worker/cpu/kernels/elementwise.h"
#include "worker/cpu/kernels/layout.h"
#include "worker/cpu/kernels/linear.h"
#include "worker/cpu/lower.h"
#include "worker/cpu/onednn.h"

namespace ddp::cpu {
namespace {

// oneDNN packs its operands first, which pays only once the weights outgrow the cache.
bool SuitsLanes(const Dense& dense) { return dense.in * dense.out <= 128 * int64_t{1024}; }

// y = x times the weight, plus the bias.
void Product(ProgramBuilder& builder, const Node& node, const Dense& dense, int bias) {
  const Layout layout = SuitsLanes(dense) ? Layout::kLanes : Layout::kRows;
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
      [dense, samples = builder.samples(), relu = node.relu](
          const Context&, const float* x, const float* w, const float* b, float* y) {
        MatrixProduct({x, false}, {w, !dense.transposed}, samples, dense.out, dense.in, y);
        for (float* row = y; row < y + samples * dense.out; row += dense.out) {
          if (b != nullptr) Add(row, b, dense.out, row);
          if (relu) Relu(row, dense.out, row);
        }
      },
      input, weight, bias, output);
}

}  // namespace

void LowerLinear(ProgramBuilder& builder, const Node& node) {
  Product(builder, node, node.dense, builder.In(node.inputs[2]));
}

void LowerLinearInputGradient(ProgramBuilder& builder, const Node& node) {
  Product(builder, node, Reversed(node.dense), kNoBuffer);
}

void LowerLinearWeightGradient(ProgramBuilder& builder, const Node& node) {
  const Dense& dense = node.dense;
  const Layout layout = SuitsLanes(dense) ? Layout::kLanes : Layout::kRows;
  const int input = builder.In(node.inputs[0], layout);
  const int gradient = builder.In(node.inputs[1], layout);
  // The weight's gradient is the sum of left[sample][i] * right[sample][j].
  const auto [left, right] =
      dense.transposed ? std::pair(input, gradient) : std::pair(gradient, input);
  const int64_t height = dense.transposed ? dense.in : dense.out;
  const int64_t width = dense.transposed ? dense.out : dense.in;
  const int64_t samples = builder.samples();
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
          SumOuterProducts(groups, a, height, rows, width, dw);
        },
        left, right, builder.GroupScratch(lanes * pitch), builder.Out(node.outputs[0]));
  } else {
    builder.Once(
        [=](const Context&, const float* a, const float* b, float* dw) {
          MatrixProduct({a, true}, {b, false}, height, width, samples, dw);
        },
        left, right, builder.Out(node.outputs[0]));
  }

  if (node.outputs[1] == kNoValue) return;
  builder.Once(
      [=, size = dense.out](const Context&, const float* dy, float* db) {
        if (layout == Layout::kLanes) return SumSamples(groups, dy, size, db);
        std::copy_n(dy, size, db);
        for (int64_t sample = 1; sample < samples; ++sample) Add(db, dy + sample * size, size, db);
      },
      gradient, builder.Out(node.outputs[1]));
}

}  // namespace ddp::cpu
