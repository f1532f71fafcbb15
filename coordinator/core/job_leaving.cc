// How workers leave a Job on purpose, and how its state outlasts them.

#include <algorithm>

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "common/net/endpoint.h"
#include "coordinator/core/job.h"

namespace ddp::coordinator {

void Job::Dismiss(ConnectionId connection, bool force, EventContext& context) {
  Member& member = rendezvous_.members().at(connection);
  member.may_refuse = !force && (member.may_refuse || !member.leaving);
  if (member.leaving) return;
  const v1::Job::State outcome = stored().outcome();
  const bool can_hand_over = IsCommand() || member.info->hello.protocol() >= kProtocolWithStacks;
  member.hands_over = IsSharded(job()) && can_hand_over && member.rank && member.has_state &&
                      !rendezvous_.is_broken() && outcome == v1::Job::unknown;
  rendezvous_.MarkLeaving(member);
  if (active() && member.rank)
    record_.Announce(v1::Event::left, member.name(), member.Describe() + " is leaving", context);
  v1::Stop& stop = *context.effects.CommandFor(connection).mutable_stop();
  stop.set_outcome(outcome);
  stop.set_interrupt(interrupted_);
  stop.set_reason(outcome == v1::Job::cancelled ? "the job was cancelled" : job().error());
  stop.set_may_refuse(member.may_refuse);
  stop.set_hand_in(outcome == v1::Job::unknown ? IsSharded(job()) : outcome != v1::Job::succeeded);
  if (member.hands_over) {
    stop.set_hand_over(true);
    stop.set_save(stored().paused() || size() < min_workers());
    return;
  }
  const auto keeps_state = [](const auto& entry) {
    return entry.second.has_state && !entry.second.leaving;
  };
  if (outcome != v1::Job::unknown || !member.has_state ||
      std::ranges::any_of(members(), keeps_state))
    return;
  member.saving = true;
  record_.mutable_job().set_generation(job().generation() + 1);
  stop.set_save(true);
  stop.set_hand_in(true);
  stop.set_generation(job().generation());
  record_.Changed(context, true);
}

// Those that have not begun go first, and rank 0 last.
void Job::ShrinkTo(int workers, bool force, EventContext& context) {
  std::multimap<int, ConnectionId, std::greater<>> by_rank;
  for (auto& [connection, member] : rendezvous_.members()) {
    by_rank.emplace(member.rank.value_or(kMaxWorkers), connection);
    if (force) member.may_refuse = false;
  }
  for (auto next = by_rank.begin(); size() > workers; ++next) Dismiss(next->second, force, context);
}

// Each of the job's other keys here says that it keeps checkpoints, or can start again.
absl::Status Job::CheckCanRegroup() const {
  const v1::JobSpec& spec = job().spec();
  if (job().state() != v1::Job::running || !RestartsAll(job()) || MaxRestarts(job()) > 0 ||
      spec.workers().min() < spec.workers().max() || spec.exact() || !spec.output().empty())
    return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the command of job ", job().id(),
      " would start again from its top, and lose what it has not saved itself. Add --force "
      "to go ahead, or run such jobs with --max-restarts."));
}

void Job::Scale(const v1::WorkerRange& workers, bool force, EventContext& context) {
  range_before_scaling_ =
      std::exchange(*record_.mutable_job().mutable_spec()->mutable_workers(), workers);
  record_.mutable_job().clear_refusal();
  record_.Announce(
      v1::Event::changed, "",
      absl::StrCat("scaled to between ", workers.min(), " and ", Count(workers.max(), "worker")),
      context);
  ShrinkTo(max_workers(), force, context);
  record_.Changed(context, true);
}

void Job::SetPaused(bool paused, bool force, EventContext& context) {
  record_.mutable_stored().set_paused(paused);
  record_.mutable_job().clear_refusal();
  if (paused) {
    ShrinkTo(0, force, context);
  } else if (force && stored().checkpoint().required()) {
    record_.mutable_stored().mutable_checkpoint()->clear_required();
    needs_its_host_ = false;
  }
  record_.Changed(context, true);
}

void Job::Migrate(bool force, EventContext& context) {
  record_.mutable_stored().set_migrating(true);
  record_.mutable_job().clear_refusal();
  record_.Announce(v1::Event::changed, "", "moving to workers with another fingerprint", context);
  ShrinkTo(0, force, context);
  record_.Changed(context, true);
}

// Whatever wanted it gone is taken back. The Cluster does that for a drain.
void Job::OnRefusal(Member& member, const std::string& why, EventContext& context) {
  if (!member.leaving) {  // Its Stop is from before the coordinator's restart.
    return rendezvous_.Break();
  }
  rendezvous_.MarkStaying(member);
  if (!member.may_refuse) return Dismiss(member.info->connection, /*force=*/true, context);
  member.has_refused = true;
  record_.mutable_stored().set_paused(false);
  record_.mutable_stored().set_migrating(false);
  v1::Job& shown = record_.mutable_job();
  if (range_before_scaling_ && size() > max_workers())
    *shown.mutable_spec()->mutable_workers() = *range_before_scaling_;
  shown.set_refusal(
      Printable(absl::StrCat(member.Describe(), " cannot write a checkpoint: ", why)));
  record_.Announce(v1::Event::fault, member.name(),
                   shown.refusal() + ". It stays, so that no work is lost", context);
  record_.Changed(context, true);
}

void Job::KeepCheckpoint(const Member& member, const v1::TrainerExit& exit) {
  v1::KeptCheckpoint kept = exit.checkpoint();
  if (member.saving && member.info->hello.protocol() < kProtocolWithStacks &&
      !job().spec().output().empty() && !IsSharded(job())) {
    kept.set_step(job().progress().step());  // It does not say, and has saved at least that.
    kept.set_job_number(std::max(job().plan().job_number(), 1));
  }
  const auto order = [](const v1::KeptCheckpoint& one) {
    return std::tuple(one.job_number(), one.step(), !one.artifact().empty());
  };
  if (kept.step() == 0 || (order(kept) < order(stored().checkpoint()) && !job().spec().resume()))
    return;
  kept.set_host(member.info->hello.host());
  kept.set_required(true);
  *record_.mutable_stored().mutable_checkpoint() = std::move(kept);
  record_.MarkUnstored();
}

void Job::OnMissingCheckpoint(const Member& member, EventContext& context) {
  v1::KeptCheckpoint& kept = *record_.mutable_stored().mutable_checkpoint();
  rendezvous_.Break();
  needs_its_host_ = kept.required() && member.info->hello.host() != kept.host();
  if (!needs_its_host_) {
    kept.clear_required();
    return record_.Announce(
        v1::Event::fault, member.name(),
        absl::StrCat("warning: the checkpoint of step ", kept.step(), " is gone from ", kept.host(),
                     ", so the job goes further back"),
        context);
  }
  for (auto& [connection, other] : rendezvous_.members()) other.has_state = false;
  if (!MissingHost().empty()) ShrinkTo(0, /*force=*/true, context);
}

}  // namespace ddp::coordinator
