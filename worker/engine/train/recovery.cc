#include "worker/engine/train/recovery.h"

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "common/job/object_path.h"
#include "worker/engine/parallel/strategy_choice.h"
#include "worker/engine/train/metrics.h"
#include "worker/runtime/comm/whereabouts.h"

namespace ddp::engine {
namespace {

// Rank 0 chooses, for the least memory that any rank has. Only it gets the reason.
absl::StatusOr<StrategyChooser::Choice> AgreeOnStrategy(const Workload& workload, Device& device,
                                                        StepExecutor& executor,
                                                        runtime::ProcessGroup& group) {
  StrategyChooser::Choice choice;
  if (HasWholeReplicas(workload.spec)) return choice;
  DDP_ASSIGN_OR_RETURN(int64_t free, executor.UsableBytes());
  v1::DeviceReport own;
  own.set_usable_bytes(free);
  DDP_ASSIGN_OR_RETURN(const auto reports,
                       runtime::AllGatherMessages(group, group.AllRanks(), own));
  for (const v1::DeviceReport& report : reports) free = std::min(free, report.usable_bytes());
  if (group.rank() == 0) {
    DDP_ASSIGN_OR_RETURN(choice, StrategyChooser(device, workload, group.size(), free).Choose());
  }
  v1::StrategyChoice chosen;
  chosen.set_kind(choice.strategy.kind);
  chosen.set_stages(choice.strategy.stages);
  chosen.set_by_memory(choice.strategy.by_memory);
  DDP_ASSIGN_OR_RETURN(chosen, runtime::BroadcastMessage(group, group.AllRanks(), chosen));
  choice.strategy = {static_cast<Strategy::Kind>(chosen.kind()), chosen.stages(),
                     chosen.by_memory()};
  return choice;
}

absl::Status WarnIfOutputIsNotShared(runtime::ElasticSession& session) {
  DDP_RETURN_IF_ERROR(runtime::Barrier(session.group()));  // Rank 0 has claimed it by now.
  v1::DeviceReport own;
  own.set_sees_output(
      runtime::OutputFolder::BelongsTo(session.settings().output, session.settings().run_id));
  DDP_ASSIGN_OR_RETURN(const auto reports, session.AllGather(own));
  const int64_t blind = std::ranges::count(reports, false, &v1::DeviceReport::sees_output);
  if (blind > 0 && session.leads()) {
    session.recorder().Warn(absl::StrCat(
        "output is not on shared storage: ", Count(blind, "rank"), " cannot see it. If the job ",
        "loses all of its workers at once, only rank 0's host has its latest checkpoint."));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Recover(const Workload& workload, Device& device, StepExecutor& executor,
                     EngineState& state, runtime::ElasticSession& session) {
  const runtime::Doing doing("joining generation", session.generation(), runtime::Doing::kLongWork);
  DDP_ASSIGN_OR_RETURN(const runtime::RecoveryPlan recovery, session.Join(state));
  runtime::ProcessGroup& group = session.group();
  DDP_ASSIGN_OR_RETURN(const std::string transport, executor.Connect(group));
  DDP_ASSIGN_OR_RETURN(const auto choice, AgreeOnStrategy(workload, device, executor, group));
  DDP_RETURN_IF_ERROR(executor.TakePlace(group.rank(), group.size(), choice.strategy));
  DDP_RETURN_IF_ERROR(session.HandOver(recovery, state, state.Owners()));
  DDP_RETURN_IF_ERROR(executor.state().Place());
  DDP_RETURN_IF_ERROR(CompareEngines(workload, device, session));
  DDP_RETURN_IF_ERROR(session.FollowLead());

  if (session.leads()) {
    v1::TrainingPlan plan = workload.Plan();
    plan.set_workers(group.size());
    plan.set_transport(transport);
    const std::string& precision = workload.spec.precision();
    plan.set_precision(precision == "tf32" && !device.traits().has_tf32 ? "fp32" : precision);
    plan.set_first_step(state.steps());
    plan.set_generation(session.generation());
    plan.set_mixed_history(state.progress().mixed);
    for (const v1::Reschedule& change : state.progress().reschedules)
      *plan.add_reschedules() = change;
    plan.set_strategy(executor.sharding().strategy().Name());
    plan.set_strategy_reason(choice.reason);
    for (const std::string& name : executor.sharding().StageStarts())
      plan.add_stages(Printable(name));
    session.recorder().SetPlan(std::move(plan));
    session.recorder().AnnouncePlan();
    RecordHistory(session.recorder(), workload, state.progress());
    RecordValidations(session.recorder(), workload, state.progress().validations);
  }
  const bool may_be_apart = state.steps() == 0 && !group.is_on_one_host() &&
                            !IsObjectPath(session.settings().provenance.job().output());
  return may_be_apart ? WarnIfOutputIsNotShared(session) : absl::OkStatus();
}

absl::Status CompareEngines(const Workload& workload, const Device& device,
                            runtime::ElasticSession& session) {
  if (device.traits().kind == "cpu" || workload.spec.mix_fingerprints()) return absl::OkStatus();
  v1::DeviceReport own;
  for (const auto& [problem, engine] : device.Engines())
    runtime::AddText(*own.mutable_engines(), problem, engine);
  DDP_ASSIGN_OR_RETURN(const auto reports, session.AllGather(own));
  std::map<std::string, std::pair<int, std::string>> first_choices;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    for (const v1::NamedText& choice : reports[rank].engines()) {
      const auto& [other, theirs] =
          first_choices.try_emplace(choice.name(), rank, choice.text()).first->second;
      if (theirs == choice.text()) continue;
      return BadInput(
          "for the ", choice.name(), ", cuDNN chose ", theirs, " on rank ", other, " but ",
          choice.text(), " on rank ", rank,
          ", which gives other bits. Install the same cuDNN and NVRTC on both hosts, or "
          "set mix_fingerprints: true.");
    }
  }
  return absl::OkStatus();
}

}  // namespace ddp::engine
