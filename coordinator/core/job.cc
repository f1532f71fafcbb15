#include "coordinator/core/job.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "common/net/endpoint.h"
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

Job::Job(v1::StoredJob stored, Seconds deadline)
    : record_(std::move(stored)),
      expected_(record_.stored().workers().begin(), record_.stored().workers().end()),
      expected_until_(deadline) {}

bool Job::Suits(const v1::Hello& hello) const {
  if (restarts_.IsBarred(hello.name()) || (IsCommand() && !hello.allows_commands())) return false;
  if (!members().empty() && members().begin()->second.info->hello.protocol() != hello.protocol())
    return false;
  const v1::Device& device = hello.device();
  if (device.failed_probe() && !IsCommand() && !job().spec().mix_fingerprints()) return false;
  if (!stored().has_placement())
    return job().spec().device() == "auto" || job().spec().device() == device.kind();
  if (device.kind() != stored().placement().kind()) return false;
  if (job().spec().mix_fingerprints() || ComputesAlike(device)) return true;
  const bool is_exact_script = (job().attached() && job().exact()) || job().spec().has_world_size();
  return !is_exact_script && device.fingerprint() == stored().placement().fingerprint();
}

bool Job::ComputesAlike(const v1::Device& device) const {
  const v1::Placement& placement = stored().placement();
  return placement.script_fingerprint().empty()
             ? device.fingerprint() == placement.fingerprint()
             : ScriptFingerprint(job().spec(), device) == placement.script_fingerprint();
}

bool Job::Accepts(const WorkerInfo& info) const {
  const bool ships_a_folder = IsCommand() && job().spec().ship();
  if (job().spec().has_world_size() || !job().spec().shard().empty())
    return Suits(info.hello) && info.hello.protocol() >= kProtocolWithWorldSize;
  return Suits(info.hello) &&
         (!ships_a_folder || info.hello.protocol() >= kProtocolWithFolderArtifacts);
}

std::string Job::WhyUnlike(const v1::Hello& hello) const {
  const v1::Device& device = hello.device();
  const v1::Placement& placement = stored().placement();
  if (IsCommand() || job().spec().mix_fingerprints()) return "";
  if (device.failed_probe()) {
    return absl::StrCat("worker ", hello.name(), " computes other bits than it should (",
                        device.fingerprint(), ")");
  }
  if (device.kind() != placement.kind() || ComputesAlike(device)) return "";
  return absl::StrCat("worker ", hello.name(), " has the fingerprint \"", device.fingerprint(),
                      "\", and the job has \"", placement.fingerprint(), "\"");
}

void Job::NoteIfUnlike(const v1::Hello& hello, EventContext& context) {
  const std::string why = WhyUnlike(hello);
  if (why.empty() || !refusals_.insert(why).second) return;
  record_.Announce(v1::Event::fault, hello.name(), "turned away: " + why, context);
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
  rendezvous_.Remove(connection);
  // Nothing has been computed yet, so any workers will do.
  if (job().generation() == 0 && members().empty()) record_.mutable_stored().clear_placement();
}

void Job::Add(WorkerInfo& info, EventContext& context) {
  if (!has_begun()) record_.mutable_job().set_start_time(context.now);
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
}

bool Job::Adopt(const WorkerInfo& info, bool usable, EventContext& context) {
  const v1::Incumbent& incumbent = info.hello.incumbent();
  const bool was_expected = expected_.erase(info.hello.name()) > 0;
  if (incumbent.run_id() != stored().run_id() || stored().outcome() != v1::Job::unknown)
    return false;
  if (incumbent.has_exit()) {
    // It ended while nobody listened.
    if (was_expected || incumbent.exit().result().state() == v1::Job::succeeded) {
      Enrol(info);
      OnExit(info.connection, incumbent.exit(), context);
    }
    return false;
  }
  if (!usable || !active() || !Suits(info.hello) || size() >= max_workers()) return false;
  if (Gpus().Excludes(info.hello.device(), info.hello.host())) return false;
  Member& member = Enrol(info);
  member.has_state = incumbent.has_state();
  if (incumbent.attached()) record_.mutable_job().set_attached(true);
  // It may still be in a generation that is over.
  if (member.has_state && !rendezvous_.has_generation()) rendezvous_.Break();
  if (!incumbent.ready().empty()) OnReady(member, incumbent.ready(), context);
  return true;
}

void Job::Dismiss(ConnectionId connection, EventContext& context) {
  Member& member = rendezvous_.members().at(connection);
  if (member.leaving) return;
  member.hands_over = !job().plan().shard().empty() && member.rank && member.has_state &&
                      !rendezvous_.is_broken() && stored().outcome() == v1::Job::unknown;
  rendezvous_.MarkLeaving(member);
  if (active() && member.rank)
    record_.Announce(v1::Event::left, member.name(), member.Describe() + " is leaving", context);
  v1::Stop& stop = *context.effects.CommandFor(connection).mutable_stop();
  stop.set_outcome(stored().outcome());
  stop.set_interrupt(interrupted_);
  stop.set_reason(stored().outcome() == v1::Job::cancelled ? "the job was cancelled"
                                                           : job().error());
  if (member.hands_over) {
    stop.set_hand_over(true);
    stop.set_save(stored().paused() || size() < min_workers());
    return;
  }
  const auto keeps_state = [](const auto& entry) {
    return entry.second.has_state && !entry.second.leaving;
  };
  if (stored().outcome() != v1::Job::unknown || !member.has_state ||
      std::any_of(members().begin(), members().end(), keeps_state))
    return;
  member.saving = true;
  record_.mutable_job().set_generation(job().generation() + 1);
  stop.set_save(true);
  stop.set_generation(job().generation());
  record_.Changed(context, true);
}

// Those that have not begun go first, and rank 0 last.
void Job::ShrinkTo(int workers, EventContext& context) {
  if (size() <= workers) return;
  std::multimap<int, ConnectionId, std::greater<>> by_rank;
  for (const auto& [connection, member] : members())
    by_rank.emplace(member.rank.value_or(kMaxWorkers), connection);
  for (auto next = by_rank.begin(); size() > workers; ++next) Dismiss(next->second, context);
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
      if (size() > min_workers() && !Suits(other.info->hello)) Dismiss(connection, context);
    }
  } else if (event.dying() && job().attached() && member.rank && !member.leaving) {
    rendezvous_.MarkDying(member);
  } else if (event.done() && job().attached()) {
    Fail(member.Describe() + " exited without creating a ddpctl.Job. Every rank must create one.",
         context);
  } else if (event.done() && member.rank && event.generation() == job().generation()) {
    member.done = true;
    if (rendezvous_.AreAllRanksDone()) Decide(v1::Job::succeeded, "", context);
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
    record_.Changed(context, false);
  } else if (event.has_progress() && !member.leaving) {
    record_.SetProgress(event.progress(), context);
    restarts_.OnProgress(event.progress().step());
  } else if (event.has_times() && event.times().ranks_size() == shown.members_size()) {
    for (v1::Member& listed : *shown.mutable_members())
      *listed.mutable_times() = event.times().ranks(listed.rank());
    shown.set_bottleneck(NameBottleneck(shown));
  } else if (event.has_stalled()) {
    rendezvous_.NoteStall({context.now, absl::StrCat(member.Describe(), " ", event.stalled())});
  }
}

void Job::OnReady(Member& member, const std::string& digest, EventContext& context) {
  if (member.ready || member.leaving) return;
  if (!WhyUnlike(member.info->hello)
           .empty()) {  // Its trainer is not the one that it was chosen for.
    NoteIfUnlike(member.info->hello, context);
    return Dismiss(member.info->connection, context);
  }
  if (!ComputesAlike(member.info->hello.device())) record_.mutable_job().set_exact(false);
  if (stored().content_digest().empty()) record_.mutable_stored().set_content_digest(digest);
  if (digest == stored().content_digest()) return rendezvous_.MarkReady(member);
  const std::string problem = absl::StrCat(
      member.Describe(), DiffersOnlyInDecoding(digest, stored().content_digest())
                             ? " decodes the job's images to other pixels than the job began with. "
                               "Install the same libjpeg and libwebp on every host."
                             : " has other model or data files under the job's paths than the job "
                               "began with. Copy the same files to every host.");
  if (job().generation() == 0) return Fail(problem, context);
  Bar(member, problem, context);
  Dismiss(member.info->connection, context);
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
  if (exit.result().state() == v1::Job::succeeded) {
    // The model is on disk, whatever else happened meanwhile.
    record_.mutable_stored().set_outcome(v1::Job::unknown);
    Decide(v1::Job::succeeded, "", context);
  } else if (exit.cause() == v1::TrainerExit::job_error) {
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
  } else if (exit.cause() == v1::TrainerExit::crashed && comes_first) {
    const std::string cause = absl::StrCat(member.Describe(), " failed: ", exit.error());
    if (RestartsAll(job())) return RestartAll(cause, context);
    record_.Announce(v1::Event::fault, member.name(), cause, context);
    if (restarts_.CountCrash(job(), member.name(), cause))
      Bar(member, restarts_.first_cause(), context);
  }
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
  if (!culprits.empty()) ShrinkTo(max_workers() + static_cast<int>(culprits.size()), context);
  return culprits;
}

void Job::OnTick(EventContext& context) {
  if (!expected_.empty() && context.now > expected_until_) {
    record_.Log(std::nullopt,
                absl::StrCat("worker ", *expected_.begin(),
                             " did not return after the coordinator's restart"),
                context);
    expected_.clear();
  }
  const std::optional<Rendezvous::Stall>& stall = rendezvous_.stall();
  const Seconds patience = IsCommand() ? kTimeForPythonToExit : kTimeForTheCause;
  if (!stall || rendezvous_.is_broken() || context.now - stall->since <= patience) return;
  RestartsAll(job()) ? RestartAll(stall->symptom, context) : OnSetback(stall->symptom, context);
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

void Job::Scale(const v1::WorkerRange& workers, EventContext& context) {
  *record_.mutable_job().mutable_spec()->mutable_workers() = workers;
  record_.Announce(
      v1::Event::changed, "",
      absl::StrCat("scaled to between ", workers.min(), " and ", Count(workers.max(), "worker")),
      context);
  ShrinkTo(max_workers(), context);
  record_.Changed(context, true);
}

void Job::SetPaused(bool paused, EventContext& context) {
  record_.mutable_stored().set_paused(paused);
  if (paused) ShrinkTo(0, context);
  record_.Changed(context, true);
}

// The first outcome stands.
void Job::Decide(v1::Job::State outcome, const std::string& error, EventContext& context) {
  if (stored().outcome() != v1::Job::unknown) return;
  record_.mutable_stored().set_outcome(outcome);
  record_.mutable_job().set_error(error);
  expected_.clear();
  record_.SetState(v1::Job::stopping, context);
  ShrinkTo(0, context);
}

void Job::Reconcile(EventContext& context) {
  if (rendezvous_.is_broken() && size() < std::ssize(members())) {
    for (auto& [connection, member] : rendezvous_.members()) {  // They would wait for the others.
      if (std::exchange(member.hands_over, false))
        context.effects.CommandFor(connection).mutable_stop();
    }
  }
  if (stored().outcome() != v1::Job::unknown) {
    if (members().empty()) record_.SetState(stored().outcome(), context);
  } else if (stored().paused()) {
    if (members().empty()) record_.SetState(v1::Job::paused, context);
  } else if (expected_.empty()) {
    const absl::Status placed = rendezvous_.Regroup(record_, restarts_.needs_a_judge(), context);
    if (!placed.ok()) Fail(std::string(placed.message()), context);
  }
  if (!record_.NeedsStoring(context.now)) return;
  std::vector<std::string> workers(expected_.begin(), expected_.end());
  for (const auto& [connection, member] : members()) workers.push_back(member.name());
  record_.Store(workers, context);
}

}  // namespace ddp::coordinator
