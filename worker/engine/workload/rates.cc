#include "worker/engine/workload/rates.h"

#include "worker/engine/workload/optimizer.h"

namespace ddp::engine {

std::set<std::string> RateKeys(const Workload& workload) {
  std::set<std::string> keys = {"optimizer.lr", "optimizer.groups"};
  for (const auto& [key, value] : workload.Math()) {
    if (key.starts_with("schedule.")) keys.insert(key);
  }
  return keys;
}

std::optional<v1::Reschedule> RescheduleSince(const v1::CheckpointHeader& checkpoint,
                                              const Workload& workload) {
  const std::set<std::string> keys = RateKeys(workload);
  const std::map<std::string, std::string> now = workload.Math();
  std::map<std::string, std::string> was;
  v1::Reschedule change;
  for (const auto& setting : checkpoint.math()) {
    was[setting.key()] = setting.value();
    if (!keys.contains(setting.key()) || now.at(setting.key()) == setting.value()) continue;
    change.add_changes(
        absl::StrCat(setting.key(), " from ", setting.value(), " to ", now.at(setting.key())));
  }
  if (change.changes().empty()) return std::nullopt;
  const auto number = [&](const char* key) { return std::strtod(was[key].c_str(), nullptr); };
  change.set_step(checkpoint.steps());
  change.set_earlier_lr(number("optimizer.lr"));
  v1::ScheduleSpec& earlier = *change.mutable_earlier_schedule();
  earlier.set_type(was["schedule.type"]);
  earlier.set_warmup_steps(std::llround(number("schedule.warmup_steps")));
  earlier.set_steps(std::llround(number("schedule.steps")));
  earlier.set_final_factor(number("schedule.final_factor"));
  earlier.set_every_steps(std::llround(number("schedule.every_steps")));
  earlier.set_every_epochs(std::llround(number("schedule.every_epochs")));
  earlier.set_gamma(number("schedule.gamma"));
  return change;
}

float RateAt(const Workload& workload, const std::vector<v1::Reschedule>& changes, int64_t step) {
  const auto later = std::ranges::upper_bound(changes, step, {}, &v1::Reschedule::step);
  const bool changed = later != changes.end();
  const v1::ScheduleSpec& rates = changed ? later->earlier_schedule() : workload.spec.schedule();
  return static_cast<float>(changed ? later->earlier_lr() : workload.spec.optimizer().lr()) *
         static_cast<float>(RateFactor(rates, workload.schedule, step));
}

}  // namespace ddp::engine
