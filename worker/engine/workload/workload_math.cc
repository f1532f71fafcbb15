// Workload::Math. Checkpoints store these texts, so a key's text must never change.

#include <charconv>

#include "worker/engine/workload/optimizer.h"
#include "worker/engine/workload/workload.h"

namespace ddp::engine {
namespace {

// The engine computes in floats, and this is the shortest text that tells them apart.
std::string Number(double value) {
  char text[32];
  return {text, std::to_chars(text, std::end(text), static_cast<float>(value)).ptr};
}

template <typename List>
std::string Numbers(const List& values) {
  return values.empty() ? "none" : absl::StrJoin(values, " ", [](std::string* out, auto value) {
    *out += Number(value);
  });
}

std::string Truth(bool value) { return value ? "true" : "false"; }

std::string Groups(const v1::OptimizerSpec& optimizer) {
  std::string text;
  for (const v1::ParameterGroup& group : optimizer.groups()) {
    absl::StrAppend(&text, "{", absl::StrJoin(group.match(), " "),
                    group.has_lr() ? " lr " + Number(group.lr()) : "",
                    group.has_weight_decay() ? " weight_decay " + Number(group.weight_decay()) : "",
                    "}");
  }
  return text.empty() ? "none" : text;
}

}  // namespace

std::map<std::string, std::string> Workload::Math() const {
  const v1::OptimizerSpec& optimizer = spec.optimizer();
  const v1::ScheduleSpec& rates = spec.schedule();
  const v1::LossOptions& loss = spec.loss_options();
  const v1::DataSpec& given = spec.data();
  const Column& first = train().fields()[0].column;
  // With channels last, the column repeats them for each pixel.
  const size_t channels =
      std::max({given.normalize().mean_size(), given.normalize().std_size(), 1});
  return {
      {"model", "checksum " + model_digest},
      {"freeze", absl::StrCat("[", absl::StrJoin(spec.freeze(), ", "), "]")},
      {"data.train", "checksum " + train().digest()},
      {"data.validation",
       given.has_validation() ? "checksum " + data.at(Phase::kValidation).digest() : "none"},
      {"data.validation_split", Number(given.validation_split())},
      {"data.normalize.mean", Numbers(std::span(first.mean).first(channels))},
      {"data.normalize.std", Numbers(std::span(first.deviation).first(channels))},
      {"data.resize", Numbers(given.resize())},
      {"data.crop", Numbers(given.crop())},
      {"data.augment.random_crop", Truth(given.augment().random_crop())},
      {"data.augment.padding", absl::StrCat(given.augment().padding())},
      {"data.augment.flip", Truth(given.augment().flip())},
      {"loss", spec.loss()},
      {"loss_options.output", loss.output()},
      {"loss_options.label_smoothing", Number(loss.label_smoothing())},
      {"loss_options.class_weights", Numbers(loss.class_weights())},
      {"loss_options.ignore_index",
       absl::StrCat(loss.has_ignore_index() ? loss.ignore_index() : -100)},
      {"loss_options.class_axis", loss.has_class_axis() ? absl::StrCat(loss.class_axis()) : "none"},
      {"loss_options.shift_labels",
       Truth(loss.has_shift_labels() ? loss.shift_labels() : given.has_tokens())},
      {"optimizer.type", optimizer.type()},
      {"optimizer.lr", Number(optimizer.lr())},
      {"optimizer.momentum", Number(optimizer.momentum())},
      {"optimizer.weight_decay", Number(optimizer.weight_decay())},
      {"optimizer.nesterov", Truth(optimizer.nesterov())},
      {"optimizer.betas", Numbers(optimizer.betas())},
      {"optimizer.eps", Number(optimizer.eps())},
      {"optimizer.groups", Groups(optimizer)},
      {"schedule.type", rates.type()},
      {"schedule.warmup_steps", absl::StrCat(rates.warmup_steps())},
      {"schedule.steps", absl::StrCat(DecaySteps(rates, schedule))},
      {"schedule.final_factor", Number(rates.final_factor())},
      {"schedule.every_steps", absl::StrCat(rates.every_steps())},
      {"schedule.every_epochs", absl::StrCat(rates.every_epochs())},
      {"schedule.gamma", Number(rates.gamma())},
      {"clip_grad_norm", Number(spec.clip_grad_norm())},
      {"global_batch", absl::StrCat(spec.global_batch())},
      {"micro_batch", absl::StrCat(micro_batch)},
      {"shuffle", Truth(spec.shuffle())},
      {"drop_last", Truth(spec.drop_last())},
      {"seed", absl::StrCat(spec.seed())},
      {"precision", spec.precision()},
      {"reduction", spec.reduction()}};
}

}  // namespace ddp::engine
