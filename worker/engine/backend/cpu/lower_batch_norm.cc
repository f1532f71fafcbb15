// The sums join the loop that writes their input, and the result is left to the loops that read it.

#include <cmath>

#include "worker/engine/backend/cpu/kernels/batch_norm.h"
#include "worker/engine/backend/cpu/kernels/moves.h"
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

Turns TurnsOfSums(const ProgramBuilder& builder, const Node& node) {
  return SumsBySample(builder, node)
             ? builder.TurnsOf(node.inputs[0], kBatchNormRows * node.slab.length)
             : Turns{builder.samples()};
}

// The node, for each turn's rows.
class InTurn {
 public:
  InTurn(const ProgramBuilder& builder, const Node& node, const Turns& turns)
      : bands_(turns.bands),
        norm_{.rows = node.slab.outer * turns.width / builder.samples(),
              .channels = node.slab.length,
              .unit = node.slab.outer / (SumsBySample(builder, node) ? builder.samples() : 1),
              .relu = node.relu,
              .ceiling = node.ceiling} {}

  BatchNorm With(const Context& context, const float* moments = nullptr,
                 const float* scale = nullptr, const float* bias = nullptr) const {
    BatchNorm norm = norm_;
    if (!bands_.empty()) {
      norm.first_row = bands_[context.band].first / norm.channels;
      norm.rows = bands_[context.band].size() / norm.channels;
    }
    norm.moments = moments, norm.scale = scale, norm.bias = bias;
    return norm;
  }

 private:
  std::vector<Range> bands_;
  BatchNorm norm_;
};

int AsStored(ProgramBuilder& builder, ValueId id, const Turns& turns) {
  return builder.SlicesIn(id, turns, builder.StoredAs(id));
}

void Leave(ProgramBuilder& builder, const Node& node, ProgramBuilder::Recipe recipe) {
  const ValueId id = node.outputs[0];
  builder.Defer(node, id, node.slab.length, std::move(recipe));
  if (!HasRowsBySample(builder, node)) builder.In(id, builder.StoredAs(id));
}

}  // namespace

void LowerBatchNorm(ProgramBuilder& builder, const Node& node) {
  const int64_t channels = node.slab.length;
  const Turns turns = TurnsOfSums(builder, node);
  const int sums = builder.SharedScratch(kBatchNormSums * channels);
  const int moments = builder.Out(node.outputs[1]);
  builder.InTurns(
      turns,
      [turn = InTurn(builder, node, turns), channels](const Context& context, Elements x,
                                                      float* pivot, float* stats) {
        // Measured from the first row, so that a large mean does not swamp the variance.
        if (context.first_turn) Convert(x, channels, pivot), std::fill_n(stats, 2 * channels, 0.0F);
        SumForBatchNorm(turn.With(context), x, pivot, stats);
      },
      AsStored(builder, node.inputs[0], turns), moments, sums);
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
  Leave(
      builder, node,
      [&builder, &node, moments, scale = builder.In(node.inputs[1]),
       bias = builder.In(node.inputs[2])](const Turns& readers, int y) {
        builder.InTurns(
            readers,
            [turn = InTurn(builder, node, readers)](
                const Context& context, Elements x, const float* m, const float* s, const float* b,
                Elements out) { ApplyBatchNorm(turn.With(context, m, s, b), x, out); },
            AsStored(builder, node.inputs[0], readers), moments, scale, bias, y);
      });
}

void LowerBatchNormGradient(ProgramBuilder& builder, const Node& node) {
  const int64_t channels = node.slab.length;
  const Turns turns = TurnsOfSums(builder, node);
  const int sums = builder.SharedScratch(kBatchNormSums * channels);
  const int moments = builder.In(node.inputs[2]);
  const int scale = builder.In(node.inputs[3]);
  const int bias = builder.In(node.inputs[4]);
  const auto in_turns = [=, &builder, &node](const Turns& cut, auto kernel, auto... more) {
    const int gradient = AsStored(builder, node.inputs[0], cut);
    builder.InTurns(
        cut,
        [kernel, turn = InTurn(builder, node, cut)](const Context& context, Elements dy, Elements x,
                                                    const float* m, const float* s, const float* b,
                                                    auto... rest) {
          kernel(context, turn.With(context, m, s, b), dy, x, rest...);
        },
        gradient, AsStored(builder, node.inputs[1], cut), moments, scale, bias, more...);
  };
  in_turns(
      turns,
      [](const Context& context, const BatchNorm& norm, Elements dy, Elements x, float* stats) {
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
  Leave(builder, node, [in_turns, sums](const Turns& readers, int dx) {
    in_turns(
        readers,
        [](const Context&, const BatchNorm& norm, Elements dy, Elements x, const float* trend,
           Elements out) { ApplyBatchNormGradient(norm, dy, x, trend, out); },
        sums, dx);
  });
}

}  // namespace ddp::engine::cpu
