#include "coordinator/core/job.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "common/job/object_path.h"
#include "coordinator/core/bottleneck.h"

namespace ddp::coordinator {
namespace {

// A lost connection is usually the symptom of a death that is about to be reported.
constexpr Seconds kTimeForTheCause = 1;
constexpr Seconds kTimeForPythonToExit = 10;

// The engine's digest of its files is followed by a comma and that of their pixels.
bool DiffersOnlyInDecoding(const std::string& digest, const std::string& other) {
  return digest.substr(0, digest.find(',')) == other.substr(0, other.find(','));
}

}  // namespace

Job::Job(v1::StoredJob stored, Seconds now, Seconds heartbeat_timeout)
    : record_(std::move(stored)),
      rendezvous_(heartbeat_timeout),
      heartbeat_timeout_(heartbeat_timeout),
      expected_(record_.stored().workers().begin(), record_.stored().workers().end()),
      expected_until_(now + heartbeat_timeout) {
  watch_.Restart(now);
}

TakenGpus Job::Gpus() const {
  TakenGpus gpus;
  for (const auto& [connection, member] : members()) {
    if (!member.leaving) gpus.Take(member.info->hello.device(), member.info->hello.host());
  }
  return gpus;
}

Member& Job::Enrol(const WorkerInfo& info) {
  const v1::Device& device = info.hello.device();
  if (!stored().has_placement()) {
    v1::Placement& placement = *record_.mutable_stored().mutable_placement();
    placement.set_kind(device.kind());
    placement.set_fingerprint(device.fingerprint());
    if (IsCommand() && !device.model().empty())
      placement.set_script_fingerprint(ScriptFingerprint(job().spec(), device));
  }
  if (!ComputesAlike(device)) record_.mutable_job().set_exact(false);
  record_.MarkUnstored();
  return rendezvous_.Enrol(info);
}

void Job::Remove(ConnectionId connection) {
  if (!members().at(connection).ready) record_.mutable_job().clear_staging();
  rendezvous_.Remove(connection);
  // Nothing has been computed yet, so any workers will do.
  if (job().generation() == 0 && members().empty()) record_.mutable_stored().clear_placement();
}

void Job::Add(WorkerInfo& info, EventContext& context) {
  if (!has_begun()) record_.mutable_job().set_start_time(context.now);
  if (stored().migrating()) {
    v1::StoredJob& row = record_.mutable_stored();
    row.clear_migrating();
    row.clear_placement();
    row.clear_content_digest();  // The checkpoint says what the data must be.
  }
  const Member& member = Enrol(info);
  if (job().generation() > 0)
    record_.Announce(v1::Event::joined, member.name(), member.Describe() + " is joining", context);
  v1::Prepare& prepare = *context.effects.CommandFor(info.connection).mutable_prepare();
  prepare.set_job_id(job().id());
  prepare.set_run_id(stored().run_id());
  *prepare.mutable_spec() = job().spec();
  prepare.set_ticket(++info.ticket);
  prepare.set_attached(job().attached());
  prepare.set_upload_id(stored().upload_id());
  prepare.set_is_under_way(job().generation() > 0);
  prepare.set_owner(job().owner());
  prepare.set_by_admin(stored().by_admin());
  if (!stored().checkpoint().artifact().empty())
    *prepare.mutable_checkpoint() = stored().checkpoint();
}

bool Job::Adopt(const WorkerInfo& info, bool usable, EventContext& context) {
  const v1::Incumbent& incumbent = info.hello.incumbent();
  const bool was_expected = expected_.erase(info.hello.name()) > 0;
  const bool is_decided = stored().outcome() != v1::Job::unknown;
  if (incumbent.run_id() != stored().run_id() || (is_decided && !was_expected)) return false;
  if (incumbent.has_exit()) {
    // It ended while nobody listened.
    if (was_expected || incumbent.exit().result().state() == v1::Job::succeeded) {
      Enrol(info);
      OnExit(info.connection, incumbent.exit(), context);
    }
    return false;
  }
  const bool stays = usable && active() && Suits(info.hello) && size() < max_workers() &&
                     !Gpus().Excludes(info.hello.device(), info.hello.host());
  // One that was given up on may have an older state than the checkpoint that the job awaits.
  if (!was_expected && (!stays || stored().checkpoint().required())) return false;
  Member& member = Enrol(info);
  member.has_state = incumbent.has_state();
  if (incumbent.attached()) record_.mutable_job().set_attached(true);
  // It may still be in a generation that is over.
  if (member.has_state && !rendezvous_.has_generation()) rendezvous_.Break();
  if (!incumbent.ready().empty()) OnReady(member, incumbent.ready(), context);
  if (!stays) Dismiss(info.connection, /*force=*/is_decided, context);  // It may be saving already.
  return true;
}

std::vector<ConnectionId> Job::OnEvent(ConnectionId connection, const v1::TrainerEvent& event,
                                       EventContext& context) {
  Member& member = rendezvous_.members().at(connection);
  if (event.has_log()) {
    const bool unlabelled = !member.rank && !event.has_rank() && IsCommand();
    record_.Log(event.has_rank() ? event.rank() : member.rank,
                (unlabelled ? member.Describe() + ": " : "") + event.log(), context,
                event.standard_error());
  }
  OnCommandEvent(member, event, context);
  if (event.has_stacks()) member.stacks = event.stacks();
  const bool is_awaited = member.rank || member.leaving || !rendezvous_.has_generation();
  if (event.has_staging()) {
    event.staging().path().empty()
        ? record_.mutable_job().clear_staging()
        : void(*record_.mutable_job().mutable_staging() = event.staging());
    record_.Changed(context, false);
  }
  if ((event.moved() || event.has_staging()) && is_awaited) OnProgress(context);
  if (event.terminated()) Dismiss(connection, /*force=*/true, context);
  if (event.has_refusal()) OnRefusal(member, event.refusal(), context);
  if (event.has_ready()) OnReady(member, event.ready(), context);
  if (event.has_exit()) OnExit(connection, event.exit(), context);
  if (event.has_exit() || event.generation() != job().generation() || !member.rank) return {};
  if (event.has_dispute() && !rendezvous_.is_broken()) return OnDispute(event.dispute(), context);
  OnRankEvent(member, event, context);
  return {};
}

void Job::OnCommandEvent(Member& member, const v1::TrainerEvent& event, EventContext& context) {
  if (event.attached() && RestartsAll(job())) {
    record_.mutable_job().set_attached(true);
    record_.mutable_job().set_exact(true);  // Until its plan says otherwise.
    record_.Changed(context, true);
    for (const auto& [connection, other] : members()) {
      if (size() > min_workers() && !Suits(other.info->hello))
        Dismiss(connection, /*force=*/true, context);
    }
  } else if (event.dying() && job().attached() && member.rank && !member.leaving) {
    rendezvous_.MarkDying(member);
  } else if (event.done() && job().attached()) {
    Fail(member.Describe() + " exited without creating a ddpctl.Job. Every rank must create one.",
         context);
  } else if (event.done() && member.rank && event.generation() == job().generation()) {
    member.done = true;
    if (!rendezvous_.AreAllRanksDone() || stored().outcome() != v1::Job::unknown) return;
    if (job().spec().ship())
      record_.mutable_stored().set_awaits_files_from(rendezvous_.WithRank(0)->name());
    Decide(v1::Job::succeeded, "", context);
  }
}

// From a rank of the present generation.
void Job::OnRankEvent(const Member& member, const v1::TrainerEvent& event, EventContext& context) {
  v1::Job& shown = record_.mutable_job();
  if (event.has_letter() && !rendezvous_.is_broken()) {
    if (const Member* peer = rendezvous_.WithRank(event.letter().peer()))
      (*context.effects.CommandFor(peer->info->connection).mutable_letter() = event.letter())
          .set_peer(member.rank.value_or(0));
  } else if (event.has_plan()) {
    *shown.mutable_plan() = event.plan();
    if (event.plan().mixed_history()) shown.set_exact(false);
    for (auto& [id, other] : rendezvous_.members()) other.has_state |= other.rank.has_value();
    if (shown.state() == v1::Job::starting) record_.SetState(v1::Job::running, context);
    needs_its_host_ = false;
    const bool was_required = stored().checkpoint().required();
    if (was_required) record_.mutable_stored().mutable_checkpoint()->clear_required();
    record_.Changed(context, was_required);
  } else if (event.has_progress() && !member.leaving) {
    OnProgress(context);
    // As when a rank that was to hand its shard over has stayed.
    if (shown.state() == v1::Job::starting && shown.plan().generation() == shown.generation())
      record_.SetState(v1::Job::running, context);
    record_.SetProgress(event.progress(), context);
    restarts_.OnProgress(event.progress().step());
  } else if (event.has_times() && event.times().ranks_size() == shown.members_size()) {
    for (v1::Member& listed : *shown.mutable_members())
      *listed.mutable_times() = event.times().ranks(listed.rank());
    shown.set_bottleneck(NameBottleneck(shown));
  } else if (event.has_validations()) {
    record_.mutable_history().validations = event.validations();
  } else if (event.lacks_checkpoint()) {
    OnMissingCheckpoint(member, context);
  } else if (event.outdated_by() > job().generation()) {  // The database is from a backup.
    shown.set_generation(event.outdated_by());
    rendezvous_.Break();
  } else if (event.has_stalled()) {
    if (event.has_cut_from() && job().has_progress()) {
      if (cuts_.generation != job().generation()) cuts_ = {job().generation(), context.now};
      for (const int rank : {member.rank.value_or(0), event.cut_from()}) ++cuts_.mentions[rank];
    }
    rendezvous_.NoteStall({context.now, absl::StrCat(member.Describe(), " ", event.stalled())});
  }
}

void Job::OnReady(Member& member, const std::string& digest, EventContext& context) {
  if (member.ready || member.leaving) return;
  if (!WhyUnlike(member.info->hello)
           .empty()) {  // Its trainer is not the one that it was chosen for.
    NoteIfUnlike(member.info->hello, context);
    return Dismiss(member.info->connection, /*force=*/true, context);
  }
  if (!ComputesAlike(member.info->hello.device())) record_.mutable_job().set_exact(false);
  if (stored().content_digest().empty()) record_.mutable_stored().set_content_digest(digest);
  if (digest == stored().content_digest()) return rendezvous_.MarkReady(member);
  const std::string problem = absl::StrCat(
      member.Describe(), DiffersOnlyInDecoding(digest, stored().content_digest())
                             ? " decodes the job's images to other pixels than the job began with. "
                               "Install the same libjpeg and libwebp on every host."
                         : UsesObjects(job().spec())
                             ? " finds other objects or files under the job's paths than the job "
                               "began with. Put the earlier versions back, and resume the job."
                             : " has other model or data files under the job's paths than the job "
                               "began with. Copy the same files to every host.");
  if (job().generation() == 0) return Fail(problem, context);
  Bar(member,
      spoiled_by_.empty() ? problem
                          : spoiled_by_ + ". Put the earlier file back, and resume the job.",
      context);
  Dismiss(member.info->connection, /*force=*/true, context);
}

void Job::OnLost(ConnectionId connection, const std::string& how, EventContext& context) {
  const Member& member = members().at(connection);
  const std::string cause = absl::StrCat(member.Describe(), " is lost: ", how);
  const bool breaks = RestartsAll(job()) && member.rank && !rendezvous_.is_broken();
  if (!member.leaving || member.died_as)
    record_.Announce(v1::Event::lost, member.name(), cause, context);
  Remove(connection);
  if (breaks) RestartAll(cause, context);
}

void Job::OnDetached(ConnectionId connection, const std::string& how, EventContext& context) {
  const Member& member = members().at(connection);
  if (!RestartsAll(job()) || (rendezvous_.is_broken() && expected_.empty()))
    return OnLost(connection, how, context);
  expected_.insert(member.name());
  // The worker may learn only from gRPC's keep-alive that its stream has ended.
  constexpr Seconds kTimeToNotice = 30;
  expected_until_ = context.now + kTimeToNotice + heartbeat_timeout_;
  Remove(connection);
  rendezvous_.Break();
  rendezvous_.ForgetRanks();
}

void Job::OnExit(ConnectionId connection, const v1::TrainerExit& exit, EventContext& context) {
  const Member member = members().at(connection);
  // The ranks of a command that restarts all fall together, and only the first tells why.
  const bool comes_first =
      (!member.leaving || member.died_as) &&
      (!RestartsAll(job()) || !member.ready || (member.rank && !rendezvous_.is_broken()));
  Remove(connection);
  for (int i = 0; comes_first && i < exit.traceback_size(); ++i)
    record_.Log(exit.has_rank() ? exit.rank() : member.rank, exit.traceback(i), context, true);
  if (exit.has_result()) *record_.mutable_job().mutable_result() = exit.result();
  KeepCheckpoint(member, exit);
  const bool owes_files = stored().awaits_files_from() == member.name();
  if (owes_files) record_.mutable_stored().clear_awaits_files_from();
  if (!exit.lost_results().empty() && (owes_files || exit.result().state() == v1::Job::succeeded)) {
    record_.mutable_stored().set_outcome(v1::Job::unknown);
    Fail(absl::StrCat(member.Describe(), " has finished the job, but ", exit.lost_results()),
         context);
  } else if (exit.spoils_state()) {
    OnSpoiledState(exit.error(), context);
  } else if (exit.result().state() == v1::Job::succeeded) {
    // The model is on disk, whatever else happened meanwhile.
    record_.mutable_stored().set_outcome(v1::Job::unknown);
    Decide(v1::Job::succeeded, "", context);
  } else if (exit.cause() == v1::TrainerExit::job_error && !exit.out_of_memory()) {
    // A file may be wrong on one host only, which is no reason to end a job that is under way.
    const auto elsewhere = [&](const auto& entry) {
      return entry.second.info->hello.host() != member.info->hello.host();
    };
    const bool one_host = std::none_of(members().begin(), members().end(), elsewhere);
    const std::string error =
        IsCommand() ? absl::StrCat(member.Describe(), " failed: ", exit.error())
        : one_host  ? exit.error()
                    : absl::StrCat(exit.error(), " (seen by ", member.Describe(), ")");
    (member.ready && !exit.joining()) || job().generation() == 0 ? Fail(error, context)
                                                                 : Bar(member, error, context);
  } else if ((exit.cause() == v1::TrainerExit::crashed || exit.out_of_memory()) && comes_first) {
    OnCrash(member, exit, context);
  }
}

void Job::OnCrash(const Member& member, const v1::TrainerExit& exit, EventContext& context) {
  const std::string cause = absl::StrCat(member.Describe(), " failed: ", exit.error());
  // It would only run out again, unless its owner knows better.
  if (exit.out_of_memory() && !(IsCommand() && job().spec().has_max_restarts()))
    return RestartsAll(job()) || job().generation() == 0 ? Fail(cause, context)
                                                         : Bar(member, cause, context);
  if (RestartsAll(job())) return RestartAll(cause, context);
  record_.Announce(v1::Event::fault, member.name(), cause, context);
  if (restarts_.CountCrash(job(), member.name(), cause))
    Bar(member, restarts_.first_cause(), context);
}

// New trainers read the data again, so one that was only touched costs no more than some steps.
void Job::OnSpoiledState(const std::string& cause, EventContext& context) {
  const bool is_known = !spoiled_by_.empty() && !rendezvous_.has_generation();
  spoiled_by_ = cause;
  if (is_known) return;
  for (auto& [connection, member] : rendezvous_.members()) member.has_state = false;
  OnSetback(cause + "; going back to the last checkpoint, if its content is still the same",
            context);
  ShrinkTo(0, /*force=*/true, context);
}

std::vector<ConnectionId> Job::OnDispute(const v1::Dispute& dispute, EventContext& context) {
  std::vector<ConnectionId> culprits;
  std::string verdict;
  for (const int rank : dispute.culprits()) {
    Member* member = rendezvous_.WithRank(rank);
    if (member == nullptr) continue;
    culprits.push_back(member->info->connection);
    member->has_state = false;  // It must not write a checkpoint on its way out.
    absl::StrAppend(&verdict, member->Describe(), " is outvoted and quarantined; ");
  }
  restarts_.OnDispute(!culprits.empty());
  if (culprits.empty()) verdict = "it takes a third worker to tell which is wrong; ";
  OnSetback(absl::StrCat(dispute.reason(), ": ", verdict, "going back to the last verified state"),
            context);
  if (!culprits.empty())
    ShrinkTo(max_workers() + static_cast<int>(culprits.size()), /*force=*/true, context);
  return culprits;
}

bool Job::OnTick(EventContext& context) {
  if (!expected_.empty() && context.now > expected_until_) {
    record_.Log(std::nullopt,
                absl::StrCat("worker ", *expected_.begin(),
                             " did not return after the coordinator's absence"),
                context);
    expected_.clear();
  }
  WatchProgress(context);
  const std::optional<Rendezvous::Stall>& stall = rendezvous_.stall();
  const Seconds patience = IsCommand() ? kTimeForPythonToExit : kTimeForTheCause;
  // A rank that has handed its shard over is gone before its exit is reported.
  const bool is_explained =
      rendezvous_.is_broken() ||
      std::ranges::any_of(members(), [](const auto& entry) { return entry.second.hands_over; });
  if (stall && !is_explained && !HandleCuts(context) && context.now - stall->since > patience)
    RestartsAll(job()) ? RestartAll(stall->symptom, context) : OnSetback(stall->symptom, context);
  bool reopens = false;
  for (auto& [host, ban] : cut_off_) {
    if (ban.until > 0 && ban.until < context.now) ban.until = 0, reopens = true;
  }
  return reopens;
}

void Job::OnSetback(const std::string& what, EventContext& context) {
  rendezvous_.Break();
  record_.Announce(v1::Event::fault, "", what, context);
  if (restarts_.CountSetback(job()))
    Fail(restarts_.first_cause().empty() ? what : restarts_.first_cause(), context);
}

void Job::RestartAll(const std::string& cause, EventContext& context) {
  rendezvous_.Break();
  if (restarts_.CountRestartOfAll(job(), cause)) return Fail(restarts_.first_cause(), context);
  record_.Announce(
      v1::Event::fault, "",
      absl::StrCat(cause, "; restart ", restarts_.restarts(), " of ", MaxRestarts(job())), context);
}

void Job::Bar(const Member& member, const std::string& cause, EventContext& context) {
  restarts_.Bar(member.name(), cause);
  record_.Announce(v1::Event::fault, member.name(),
                   absl::StrCat("giving up on worker ", member.name(), ": ", cause), context);
}

void Job::OnShortage(const std::string& waiting_for, bool for_good, EventContext& context) {
  if (for_good && !restarts_.barred_for().empty()) return Fail(restarts_.barred_for(), context);
  if (job().waiting_for() == waiting_for) return;
  record_.mutable_job().set_waiting_for(waiting_for);
  record_.Changed(context, false);
}

// The first outcome stands.
void Job::Decide(v1::Job::State outcome, const std::string& error, EventContext& context) {
  if (stored().outcome() != v1::Job::unknown) return;
  record_.mutable_stored().set_outcome(outcome);
  record_.mutable_job().set_error(error);
  expected_.clear();
  record_.SetState(v1::Job::stopping, context);
  ShrinkTo(0, /*force=*/true, context);
}

void Job::CheckFilesArrived(EventContext& context) {
  v1::StoredJob& row = record_.mutable_stored();
  if (!row.awaits_files_from().empty()) {
    row.set_outcome(v1::Job::unknown);
    Fail(absl::StrCat("the command succeeded, but worker ", row.awaits_files_from(),
                      " was lost before it had handed in the files that it wrote. They are in that "
                      "worker's own folder."),
         context);
  }
  if (row.outcome() == v1::Job::succeeded) row.clear_checkpoint();
}

void Job::Reconcile(EventContext& context) {
  if (rendezvous_.is_broken() && size() < std::ssize(members())) {
    for (auto& [connection, member] : rendezvous_.members()) {  // They would wait for the others.
      if (std::exchange(member.hands_over, false))
        context.effects.CommandFor(connection).mutable_stop();
    }
  }
  const bool is_vacant = members().empty() && expected_.empty();
  if (stored().outcome() != v1::Job::unknown) {
    if (is_vacant) {
      CheckFilesArrived(context);
      record_.SetState(stored().outcome(), context);
    }
  } else if (stored().paused()) {
    if (is_vacant) record_.SetState(v1::Job::paused, context);
  } else if (expected_.empty()) {
    const absl::Status placed =
        rendezvous_.Regroup(record_, restarts_.needs_a_judge() || needs_its_host_, context);
    if (!placed.ok()) Fail(std::string(placed.message()), context);
  }
  if (!record_.NeedsStoring(context.now)) return;
  std::vector<std::string> workers(expected_.begin(), expected_.end());
  for (const auto& [connection, member] : members()) workers.push_back(member.name());
  record_.Store(workers, context);
}

}  // namespace ddp::coordinator
