// Convolutions with the channels last.

#include "worker/engine/backend/cpu/conv_turns.h"
#include "worker/engine/backend/cpu/kernels/depthwise.h"
#include "worker/engine/backend/cpu/kernels/moves.h"
#include "worker/engine/backend/cpu/kernels/small_gemm.h"
#include "worker/engine/backend/cpu/kernels/winograd.h"
#include "worker/engine/backend/cpu/lower.h"

namespace ddp::engine::cpu {
namespace {

ConvTurns TurnsFor(const ProgramBuilder& builder, const Node& node) {
  return {builder.samples(), node.window, !SuitsWinograd(node.window)};
}

std::vector<Patches> PatchesOf(const std::vector<Window>& bands, Patches (*make)(const Window&)) {
  std::vector<Patches> patches(bands.size());
  std::ranges::transform(bands, patches.begin(), make);
  return patches;
}

// The forward pass or the input's gradient.
class Product {
 public:
  Product(ProgramBuilder& builder, const Node& node)
      : builder_(builder),
        node_(node),
        forward_(node.op == Op::kConv),
        turns_(TurnsFor(builder, node)),
        reads_(forward_ ? turns_.inputs : turns_.output_gradients),
        writes_(forward_ ? turns_.outputs : turns_.input_gradients),
        weight_(builder.In(node.inputs[1])),
        bias_(forward_ ? builder.In(node.inputs[2]) : kNoBuffer) {}

  void Winograd() {
    const Window window = forward_ ? turns_.window : Reversed(turns_.window);
    const int input = builder_.SlicesIn(node_.inputs[0], reads_);
    builder_.InTurns(
        writes_,
        [window, reversed = !forward_, relu = node_.relu](const Context& context, const float* x,
                                                          const float* w, const float* b,
                                                          float* points, float* scratch, float* y) {
          if (context.first_turn) WeightsToPoints(window, reversed, w, points);
          MultiplyWinograd(window, x, points, {b, relu}, scratch, y);
        },
        input, weight_, bias_, builder_.SharedScratch(WinogradWeightFloats(window)),
        builder_.CallScratch(WinogradScratchFloats(window)),
        builder_.SlicesOut(node_.outputs[0], writes_));
  }

  void Depthwise() {
    const int input = builder_.SlicesIn(node_.inputs[0], reads_);
    builder_.InTurns(
        writes_,
        [patches = Bands(), channels = node_.window.groups, taps = node_.window.taps(),
         relu = node_.relu](const Context& context, const float* x, const float* w, const float* b,
                            float* by_tap, float* y) {
          if (context.first_turn) TransposeMatrix(w, taps, channels, taps, by_tap, channels);
          MultiplyDepthwise(patches[context.band], x, channels, by_tap, {b, relu}, y);
        },
        input, weight_, bias_, builder_.SharedScratch(node_.window.weights()),
        builder_.SlicesOut(node_.outputs[0], writes_));
  }

  void Gemm() {
    const Window& window = turns_.window;
    const int64_t groups = window.groups;
    const int64_t ins = window.in_channels / groups;
    const int64_t outs = window.out_channels / groups;
    const int64_t filter = window.taps() * ins;
    const Factor factor = forward_ ? Factor{outs, 1, filter} : Factor{ins, filter, 1, outs, ins};
    const std::vector<Patches> bands = Bands();
    const GemmRoom room = RoomForGemm(builder_, node_, bands, factor, groups);
    const int input = builder_.SlicesIn(node_.inputs[0], reads_, builder_.OperandLayout());
    builder_.InTurns(
        writes_,
        [=, reads = forward_ ? ins : outs, relu = node_.relu](
            const Context& context, Elements x, const float* w, const float* packed, const float* b,
            float* scratch, Elements y) {
          for (int64_t group = 0; group < groups; ++group) {
            const Weights own = {w + group * outs * filter,
                                 packed == nullptr ? packed : packed + group * room.packed_floats};
            MultiplyPatches(bands[context.band], x + group * reads, factor, own,
                            {b == nullptr ? b : b + group * outs, relu}, scratch,
                            y + group * factor.columns);
          }
        },
        input, weight_, room.packed, bias_, room.scratch,
        builder_.SlicesOut(node_.outputs[0], writes_, builder_.StoredAs(node_.outputs[0])));
  }

 private:
  std::vector<Patches> Bands() const {
    return forward_ ? PatchesOf(turns_.forward, Patches::OfInput)
                    : PatchesOf(turns_.backward, Patches::OfOutput);
  }

  ProgramBuilder& builder_;
  const Node& node_;
  const bool forward_;
  const ConvTurns turns_;
  const Turns& reads_;
  const Turns& writes_;
  const int weight_, bias_;
};

// It reads the output's gradient in the same bands as the input's gradient will, so that a
// BatchNorm computes them once for both.
class WeightGradient {
 public:
  WeightGradient(ProgramBuilder& builder, const Node& node, Layout operands)
      : builder_(builder),
        node_(node),
        turns_(TurnsFor(builder, node)),
        input_(builder.SlicesIn(node.inputs[0], turns_.inputs, operands)),
        gradient_(builder.SlicesIn(node.inputs[1], turns_.output_gradients, operands)),
        skips_(turns_.forward.size()) {
    for (size_t band = 0; band < turns_.outputs.bands.size(); ++band)
      skips_[band] = turns_.outputs.bands[band].first - turns_.output_gradients.bands[band].first;
  }

  void Bias() {
    const int64_t channels = node_.window.out_channels;
    builder_.InTurns(
        turns_.outputs,
        [channels, bands = turns_.forward, skips = skips_](const Context& context, Elements dy,
                                                           float* scratch, float* db) {
          const Window& band = bands[context.band];
          SumSlab({1, band.batch * band.out_area(), channels}, dy + skips[context.band],
                  context.first_turn ? db : scratch);
          if (!context.first_turn) Add(db, scratch, channels, db);
        },
        gradient_, builder_.CallScratch(channels), builder_.Out(node_.outputs[1]));
  }

  void Winograd() {
    const Window& window = turns_.window;
    builder_.InTurns(
        turns_.outputs,
        [window, is_sum = builder_.ClaimSum(node_.outputs[0])](
            const Context& context, const float* x, const float* dy, float* points, float* scratch,
            float* dw) {
          CorrelateWinograd(window, x, dy, !context.first_turn, scratch, points);
          if (context.last_turn)
            PointsToGradient(window, points, is_sum ? context.siblings : Siblings(), dw);
        },
        input_, gradient_, builder_.SharedScratch(WinogradWeightFloats(window)),
        builder_.CallScratch(WinogradScratchFloats(window)), builder_.Out(node_.outputs[0]));
  }

  void Depthwise() {
    builder_.InTurns(
        turns_.outputs,
        [patches = PatchesOf(turns_.forward, Patches::OfInput), skips = skips_,
         channels = node_.window.groups, taps = node_.window.taps()](
            const Context& context, const float* x, const float* dy, float* by_tap, float* dw) {
          if (context.first_turn) std::fill_n(by_tap, taps * channels, 0.0F);
          CorrelateDepthwise(patches[context.band], x, dy + skips[context.band], channels, by_tap);
          if (context.last_turn) TransposeMatrix(by_tap, channels, taps, channels, dw, taps);
        },
        input_, gradient_, builder_.SharedScratch(node_.window.weights()),
        builder_.Out(node_.outputs[0]));
  }

  void Gemm() {
    builder_.InTurns(
        turns_.outputs,
        [window = node_.window, bands = PatchesOf(turns_.forward, Patches::OfInput), skips = skips_,
         is_sum = builder_.ClaimSum(node_.outputs[0])](const Context& context, Elements x,
                                                       Elements dy, float* scratch, float* dw) {
          const Patches& patches = bands[context.band];
          const int64_t outs = window.out_channels / window.groups;
          for (int64_t group = 0; group < window.groups; ++group) {
            CorrelatePatches(patches, x + group * (window.in_channels / window.groups),
                             dy + (skips[context.band] + group * outs), outs, !context.first_turn,
                             is_sum ? context.siblings : Siblings(), scratch,
                             dw + group * outs * patches.columns);
          }
        },
        input_, gradient_, builder_.CallScratch(kGemmScratchFloats),
        builder_.Out(node_.outputs[0]));
  }

 private:
  ProgramBuilder& builder_;
  const Node& node_;
  const ConvTurns turns_;
  const int input_, gradient_;
  std::vector<int64_t> skips_;  // By band, from the start of the gradient's to the output's.
};

template <typename Lowering>
void ByShape(const Window& window, Lowering& lowering) {
  SuitsWinograd(window) ? lowering.Winograd()
  : IsDepthwise(window) ? lowering.Depthwise()
                        : lowering.Gemm();
}

}  // namespace

void LowerWideConv(ProgramBuilder& builder, const Node& node) {
  Product product(builder, node);
  ByShape(node.window, product);
}

void LowerWideConvWeightGradient(ProgramBuilder& builder, const Node& node) {
  WeightGradient gradient(
      builder, node, StaysFloat32(builder.graph(), node) ? Layout::kRows : builder.OperandLayout());
  if (node.outputs[1] != kNoValue) gradient.Bias();
  ByShape(node.window, gradient);
}

}  // namespace ddp::engine::cpu
