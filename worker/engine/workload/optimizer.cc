#include "worker/engine/workload/optimizer.h"

#include <cmath>
#include <numbers>

#include "common/base/sampler.h"
#include "common/base/text.h"
#include "worker/engine/graph/elementary.h"

namespace ddp::engine {
namespace {

constexpr uint64_t kDropoutStream = 0x64726f70;

UpdateRule RuleOf(const v1::JobSpec& spec) {
  const v1::OptimizerSpec& given = spec.optimizer();
  const bool sgd = given.type() == "sgd";
  const double momentum = sgd ? given.momentum() : given.betas(0);
  const double beta = sgd ? 0 : given.betas(1);
  return {.optimizer = sgd                      ? Optimizer::kSgd
                       : given.type() == "adam" ? Optimizer::kAdam
                                                : Optimizer::kAdamW,
          .nesterov = given.nesterov() ? 1 : 0,
          .momentum = static_cast<float>(momentum),
          .one_minus_momentum = static_cast<float>(1 - momentum),
          .beta = static_cast<float>(beta),
          .one_minus_beta = static_cast<float>(1 - beta),
          .epsilon = static_cast<float>(given.eps()),
          .largest_norm = static_cast<float>(spec.clip_grad_norm())};
}

}  // namespace

int SlotsOf(const v1::OptimizerSpec& optimizer) {
  return optimizer.type() != "sgd" ? 2 : optimizer.momentum() > 0 ? 1 : 0;
}

absl::StatusOr<Update> PlanUpdate(const v1::JobSpec& spec, const std::vector<Parameter>& parameters,
                                  const std::set<std::string>& reached) {
  const v1::OptimizerSpec& optimizer = spec.optimizer();
  for (const v1::ParameterGroup& group : optimizer.groups()) {
    for (const std::string& pattern : group.match()) {
      if (std::none_of(parameters.begin(), parameters.end(),
                       [&](const Parameter& each) { return each.Matches(pattern); })) {
        return BadInput(
            "optimizer.groups has the pattern ", Quoted(pattern),
            ", which fits none of the model's parameters. ddpctl inspect lists their names.");
      }
    }
  }
  auto chunks = std::make_shared<std::vector<UpdateChunk>>();
  for (const Parameter& parameter : parameters) {
    if (parameter.frozen) continue;
    const auto found =
        std::find_if(optimizer.groups().begin(), optimizer.groups().end(), [&](const auto& group) {
          return std::any_of(
              group.match().begin(), group.match().end(),
              [&](const std::string& pattern) { return parameter.Matches(pattern); });
        });
    const v1::ParameterGroup& group =
        found == optimizer.groups().end() ? v1::ParameterGroup::default_instance() : *found;
    const double decay = !reached.contains(parameter.name) ? 0
                         : group.has_weight_decay()        ? group.weight_decay()
                                                           : optimizer.weight_decay();
    for (int64_t i = 0; i < DivideUp(parameter.range().size(), kChunkFloats); ++i) {
      const Range piece = Piece(parameter.range(), kChunkFloats, i);
      chunks->push_back({piece.first, static_cast<int32_t>(piece.size()),
                         static_cast<float>(group.has_lr() ? group.lr() : optimizer.lr()),
                         static_cast<float>(decay), parameter.statistic ? 1 : 0});
    }
  }
  if (chunks->empty()) return BadInput("freeze leaves nothing to train. Narrow its patterns.");
  return Update{.rule = RuleOf(spec), .chunks = std::move(chunks)};
}

int64_t DecaySteps(const v1::ScheduleSpec& rates, const Schedule& schedule) {
  if (rates.type() != "cosine" && rates.type() != "linear") return 0;
  return rates.steps() > 0 ? rates.steps() : schedule.total_steps();
}

double RateFactor(const v1::ScheduleSpec& rates, const Schedule& schedule, int64_t step) {
  const int64_t warmup = rates.warmup_steps();
  if (step < warmup) return static_cast<double>(step) / static_cast<double>(warmup);
  if (rates.type() == "step") {
    const int64_t drops = rates.every_steps() > 0
                              ? step / rates.every_steps()
                              : step / schedule.steps_per_epoch() / rates.every_epochs();
    return Pow(rates.gamma(), static_cast<double>(drops));
  }
  if (rates.type() == "constant") return 1;
  const int64_t length = std::max<int64_t>(DecaySteps(rates, schedule) - warmup, 1);
  const double progress =
      std::min(static_cast<double>(step - warmup) / static_cast<double>(length), 1.0);
  const double left =
      rates.type() == "linear" ? 1 - progress : (1 + Cos(std::numbers::pi * progress)) / 2;
  return rates.final_factor() + (1 - rates.final_factor()) * left;
}

StepValues ValuesForStep(const v1::JobSpec& spec, const Schedule& schedule, int64_t step) {
  const uint64_t key = MixWords(MixWords(spec.seed(), kDropoutStream), step);
  StepValues values = {{static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)},
                       static_cast<float>(RateFactor(spec.schedule(), schedule, step)),
                       1,
                       1};
  if (const auto& betas = spec.optimizer().betas(); !betas.empty()) {
    const auto updates = static_cast<double>(step + 1);
    values.first_correction = static_cast<float>(1 - Pow(betas[0], updates));
    values.second_correction = static_cast<float>(std::sqrt(1 - Pow(betas[1], updates)));
  }
  return values;
}

}  // namespace ddp::engine
