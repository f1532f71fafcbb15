#include "common/job/checker.h"

namespace ddp {
namespace {

constexpr int64_t kLargestLabel = 1 << 24;

void CheckPatterns(Checker& check, const std::string& key,
                   const google::protobuf::RepeatedPtrField<std::string>& patterns) {
  for (const std::string& pattern : patterns) {
    check.Require(!pattern.empty() && Printable(pattern) == pattern, key, "holds ", Quoted(pattern),
                  ". Give parameters' names or patterns, such as 'layer1.*'.");
  }
}

void CheckLoss(Checker& check, v1::JobSpec& spec) {
  if (FoldSpelling(spec.loss()) == "bce") spec.set_loss("binary_cross_entropy");
  check.Choose("loss", *spec.mutable_loss(),
               {"cross_entropy", "mse", "binary_cross_entropy", "model"});
  const v1::LossOptions& options = spec.loss_options();
  check.Share("loss_options.label_smoothing", options.label_smoothing());
  for (const double weight : options.class_weights())
    check.NotNegative("loss_options.class_weights", weight);
  check.Between("loss_options.ignore_index", options.ignore_index(), -kLargestLabel, kLargestLabel);
  check.Require(spec.loss() == "cross_entropy" ||
                    (options.label_smoothing() == 0 && options.class_weights().empty() &&
                     !options.has_ignore_index() && !options.has_class_axis() &&
                     (!options.shift_labels() || spec.data().has_tokens())),
                "loss_options", "has settings that only cross_entropy takes. Remove them.");
}

void CheckOptimizer(Checker& check, v1::OptimizerSpec& optimizer) {
  check.Choose("optimizer.type", *optimizer.mutable_type(), {"sgd", "adam", "adamw"});
  if (!optimizer.has_lr()) optimizer.set_lr(1e-3);
  if (!optimizer.has_weight_decay())
    optimizer.set_weight_decay(optimizer.type() == "adamw" ? 0.01 : 0);
  check.NotNegative("optimizer.lr", optimizer.lr());
  check.NotNegative("optimizer.momentum", optimizer.momentum());
  check.NotNegative("optimizer.weight_decay", optimizer.weight_decay());
  check.Require(!optimizer.nesterov() || optimizer.momentum() > 0, "optimizer.nesterov",
                "needs momentum. Set optimizer.momentum above 0.");
  for (const v1::ParameterGroup& group : optimizer.groups()) {
    check.Require(!group.match().empty(), "optimizer.groups",
                  "has a group without match. Give it patterns.");
    CheckPatterns(check, "optimizer.groups.match", group.match());
    check.NotNegative("optimizer.groups.lr", group.lr());
    check.NotNegative("optimizer.groups.weight_decay", group.weight_decay());
  }
  if (optimizer.type() == "sgd") {
    check.Require(optimizer.betas().empty() && !optimizer.has_eps(), "optimizer",
                  "has betas or eps, which sgd does not take. Remove them, or set type: adam.");
    return;
  }
  check.Require(optimizer.momentum() == 0, "optimizer.momentum",
                "is for sgd. Give Adam betas instead.");
  if (optimizer.betas().empty()) optimizer.add_betas(0.9), optimizer.add_betas(0.999);
  if (!optimizer.has_eps()) optimizer.set_eps(1e-8);
  check.Require(
      optimizer.betas_size() == 2 && std::all_of(optimizer.betas().begin(), optimizer.betas().end(),
                                                 [](double beta) { return beta >= 0 && beta < 1; }),
      "optimizer.betas", "must be two numbers from 0 to below 1, such as [0.9, 0.999].");
  check.NotNegative("optimizer.eps", optimizer.eps());
}

void CheckSchedule(Checker& check, v1::ScheduleSpec& schedule) {
  check.Choose("schedule.type", *schedule.mutable_type(), {"constant", "cosine", "linear", "step"});
  check.Between("schedule.warmup_steps", schedule.warmup_steps(), 0, kMaxSteps);
  check.Between("schedule.steps", schedule.steps(), 0, kMaxSteps);
  check.Between("schedule.every_steps", schedule.every_steps(), 0, kMaxSteps);
  check.Between("schedule.every_epochs", schedule.every_epochs(), 0, kMaxEpochs);
  check.Share("schedule.final_factor", schedule.final_factor());
  check.Share("schedule.gamma", schedule.gamma());
  const int intervals =
      (schedule.every_steps() > 0 ? 1 : 0) + (schedule.every_epochs() > 0 ? 1 : 0);
  const bool stepped = schedule.type() == "step";
  check.Require(!stepped || intervals == 1, "schedule",
                "of type step needs either every_steps or every_epochs.");
  check.Require(stepped || (intervals == 0 && !schedule.has_gamma()), "schedule",
                "has an interval or gamma, which only type: step takes.");
  check.Require(schedule.type() == "cosine" || schedule.type() == "linear" ||
                    (schedule.steps() == 0 && schedule.final_factor() == 0),
                "schedule",
                "has steps or final_factor, which only the types cosine and linear take.");
  if (stepped && !schedule.has_gamma()) schedule.set_gamma(0.1);
}

void CheckEvaluation(Checker& check, v1::JobSpec& spec) {
  v1::EvaluationSpec& evaluation = *spec.mutable_evaluation();
  const bool validates = spec.data().has_validation() || spec.data().validation_split() > 0;
  const bool has_interval = evaluation.interval_case() != v1::EvaluationSpec::INTERVAL_NOT_SET;
  check.Require(validates || !(has_interval || evaluation.has_early_stopping()), "evaluation",
                "needs validation data. Give data.validation or data.validation_split.");
  if (validates && !has_interval) evaluation.set_every_epochs(1);
  if (!evaluation.has_top_k()) evaluation.set_top_k(5);
  if (evaluation.has_every_steps())
    check.Between("evaluation.every_steps", evaluation.every_steps(), 1, kMaxSteps);
  if (evaluation.has_every_epochs())
    check.Between("evaluation.every_epochs", evaluation.every_epochs(), 1, kMaxEpochs);
  check.Between("evaluation.top_k", evaluation.top_k(), 1, kLargestLabel);
  if (!evaluation.has_early_stopping()) return;
  v1::EarlyStopping& stopping = *evaluation.mutable_early_stopping();
  check.Between("evaluation.early_stopping.patience", stopping.patience(), 1, kMaxSteps);
  check.NotNegative("evaluation.early_stopping.min_delta", stopping.min_delta());
  check.Choose("evaluation.early_stopping.metric", *stopping.mutable_metric(),
               {"loss", "accuracy"});
  check.Require(stopping.metric() == "loss" || spec.loss().ends_with("entropy"),
                "evaluation.early_stopping.metric",
                "is accuracy, which this loss does not have. Use loss.");
}

}  // namespace

void CheckTraining(Checker& check, v1::JobSpec& spec) {
  if (!spec.init().empty()) check.Path("init", spec.init(), "a safetensors file or a checkpoint");
  CheckPatterns(check, "freeze", spec.freeze());
  CheckLoss(check, spec);
  CheckOptimizer(check, *spec.mutable_optimizer());
  CheckSchedule(check, *spec.mutable_schedule());
  check.NotNegative("clip_grad_norm", spec.clip_grad_norm());
  CheckEvaluation(check, spec);
}

}  // namespace ddp
