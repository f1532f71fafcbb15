// The sums join the loop that writes their input, and the result is left to the loops that read it.

#include <cmath>

#include "worker/engine/backend/cpu/kernels/batch_norm.h"
#include "worker/engine/backend/cpu/lower.h"

namespace ddp::engine::cpu {
namespace {

// Otherwise a turn's slice would end within a row.
bool HasRowsBySample(const ProgramBuilder& builder, const Node& node) {
  return node.slab.outer % builder.samples() == 0;
}

// Which loop the sums join depends on where a pipeline is cut, and their bits must not. So they go
// either sample by sample or all at once.
bool SumsBySample(const ProgramBuilder& builder, const Node& node) {
  constexpr int64_t kFewestRows = 32;
  return HasRowsBySample(builder, node) && node.slab.outer >= kFewestRows * builder.samples();
}

int64_t WidthOfSums(const ProgramBuilder& builder, const Node& node) {
  return SumsBySample(builder, node) ? builder.WidthOf(node.inputs[0]) : builder.samples();
}

// The node, for one turn's samples.
struct Turn {
  Turn(const ProgramBuilder& builder, const Node& node, int64_t width)
      : norm{node.slab.outer * width / builder.samples(), node.slab.length,
             node.slab.outer / (SumsBySample(builder, node) ? builder.samples() : 1), node.relu,
             node.ceiling} {}

  BatchNorm With(const float* moments, const float* scale, const float* bias) const {
    return {norm.rows, norm.channels, norm.unit, norm.relu, norm.ceiling, moments, scale, bias};
  }

  BatchNorm norm;
};

void Leave(ProgramBuilder& builder, const Node& node, ProgramBuilder::Recipe recipe) {
  builder.Defer(node, node.outputs[0], std::move(recipe));
  if (!HasRowsBySample(builder, node)) builder.In(node.outputs[0]);
}

}  // namespace

void LowerBatchNorm(ProgramBuilder& builder, const Node& node) {
  const int64_t channels = node.slab.length;
  const int64_t width = WidthOfSums(builder, node);
  const int sums = builder.SharedScratch(kBatchNormSums * channels);
  const int moments = builder.Out(node.outputs[1]);
  builder.InTurnsOf(
      width,
      [turn = Turn(builder, node, width), channels](const Context& context, const float* x,
                                                    float* pivot, float* stats) {
        // Measured from the first row, so that a large mean does not swamp the variance.
        if (context.first_turn)
          std::copy_n(x, channels, pivot), std::fill_n(stats, 2 * channels, 0.0F);
        SumForBatchNorm(turn.norm, x, pivot, stats);
      },
      builder.SlicesIn(node.inputs[0], width), moments, sums);
  builder.Once(
      [channels, options = node.norm, rows = static_cast<float>(node.slab.outer)](
          const Context& context, const float* stats, const float* old_mean,
          const float* old_variance, float* mean, float* mean_change, float* variance_change) {
        const float pull = options.momentum * static_cast<float>(context.samples.size());
        for (int64_t c = 0; c < channels; ++c) {
          const float drift = stats[c] / rows;
          const float variance = std::max(stats[channels + c] / rows - drift * drift, 0.0F);
          mean[c] += drift;
          mean[channels + c] = 1 / std::sqrt(variance + options.epsilon);
          mean_change[c] = pull * (mean[c] - old_mean[c]);
          variance_change[c] =
              rows > 1 ? pull * (variance * rows / (rows - 1) - old_variance[c]) : 0;
        }
      },
      sums, builder.In(node.inputs[3]), builder.In(node.inputs[4]), moments,
      builder.Out(node.outputs[2]), builder.Out(node.outputs[3]));
  Leave(builder, node,
        [&builder, &node, moments, scale = builder.In(node.inputs[1]),
         bias = builder.In(node.inputs[2])](int64_t readers_width, int y) {
          builder.InTurnsOf(
              readers_width,
              [turn = Turn(builder, node, readers_width)](
                  const Context&, const float* x, const float* m, const float* s, const float* b,
                  float* out) { ApplyBatchNorm(turn.With(m, s, b), x, out); },
              builder.SlicesIn(node.inputs[0], readers_width), moments, scale, bias, y);
        });
}

void LowerBatchNormGradient(ProgramBuilder& builder, const Node& node) {
  const int64_t channels = node.slab.length;
  const int64_t width = WidthOfSums(builder, node);
  const int sums = builder.SharedScratch(kBatchNormSums * channels);
  const int moments = builder.In(node.inputs[2]);
  const int scale = builder.In(node.inputs[3]);
  const int bias = builder.In(node.inputs[4]);
  const auto in_turns = [=, &builder, &node](int64_t samples, auto kernel, auto... more) {
    const int gradient = builder.SlicesIn(node.inputs[0], samples);
    builder.InTurnsOf(
        samples,
        [kernel, turn = Turn(builder, node, samples)](
            const Context& context, const float* dy, const float* x, const float* m, const float* s,
            const float* b, auto*... rest) { kernel(context, turn.With(m, s, b), dy, x, rest...); },
        gradient, builder.SlicesIn(node.inputs[1], samples), moments, scale, bias, more...);
  };
  in_turns(
      width,
      [](const Context& context, const BatchNorm& norm, const float* dy, const float* x,
         float* stats) {
        if (context.first_turn) std::fill_n(stats, 2 * norm.channels, 0.0F);
        SumForBatchNormGradient(norm, dy, x, stats);
      },
      sums);
  builder.Once(
      [channels, rows = static_cast<float>(node.slab.outer)](
          const Context&, const float* means, float* stats, float* dscale, float* dbias) {
        for (int64_t c = 0; c < channels; ++c) {
          const float inverse = means[channels + c];
          dscale[c] = stats[channels + c] * inverse;
          dbias[c] = stats[c];
          stats[c] /= rows;
          stats[channels + c] *= inverse * inverse / rows;
        }
      },
      moments, sums, builder.Out(node.outputs[1]), builder.Out(node.outputs[2]));
  if (node.outputs[0] == kNoValue) return;
  Leave(builder, node, [in_turns, sums](int64_t readers_width, int dx) {
    in_turns(
        readers_width,
        [](const Context&, const BatchNorm& norm, const float* dy, const float* x,
           const float* trend, float* out) { ApplyBatchNormGradient(norm, dy, x, trend, out); },
        sums, dx);
  });
}

}  // namespace ddp::engine::cpu
