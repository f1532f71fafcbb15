// A job's members and outcome. Its generations are in job_generations.cc.

#include "coordinator/core/job.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "coordinator/core/bottleneck.h"

namespace ddp::coordinator {
namespace {

constexpr size_t kMaxLogLines = 20'000;
constexpr size_t kMaxEvents = 500;
constexpr Seconds kTimeToReadLog = 60;
constexpr size_t kLongestLogLine = 2000;

}  // namespace

JobRun::JobRun(v1::StoredJob stored, std::string folder, Seconds deadline)
    : stored_(std::move(stored)),
      folder_(std::move(folder)),
      unstored_(!IsFinal(job().state())),
      history_(JobHistory::TakeFrom(stored_)),
      expected_(stored_.workers().begin(), stored_.workers().end()),
      expected_until_(deadline) {}

void JobRun::ArchiveIfOld(Seconds now) {
  if (archived_ || !job().has_end_time() || now - job().end_time() < kTimeToReadLog) return;
  history_ = {};
  archived_ = true;
}

bool JobRun::Accepts(const WorkerInfo& info) const {
  const v1::Device& device = info.hello.device();
  if (barred_.contains(info.hello.name())) return false;
  if (!job().spec().command().empty() && !info.hello.allows_commands()) return false;
  if (!stored_.has_placement())
    return job().spec().device() == "auto" || job().spec().device() == device.kind();
  return device.kind() == stored_.placement().kind() &&
         (job().spec().mix_fingerprints() ||
          device.fingerprint() == stored_.placement().fingerprint());
}

TakenGpus JobRun::Gpus() const {
  TakenGpus gpus;
  for (const auto& [connection, member] : members_) {
    if (!member.leaving) gpus.Take(member.info->hello.device(), member.info->hello.host());
  }
  return gpus;
}

JobRun::Member& JobRun::Enrol(const WorkerInfo& info) {
  const v1::Device& device = info.hello.device();
  if (!stored_.has_placement()) {
    stored_.mutable_placement()->set_kind(device.kind());
    stored_.mutable_placement()->set_fingerprint(device.fingerprint());
  }
  if (device.fingerprint() != stored_.placement().fingerprint()) mutable_job().set_exact(false);
  ++loading_;
  unstored_ = true;
  return members_[info.connection] = {.info = &info};
}

void JobRun::Remove(ConnectionId connection) {
  const Member member = members_.extract(connection).mapped();
  leaving_ -= member.leaving ? 1 : 0;
  loading_ -= member.ready || member.leaving ? 0 : 1;
  broken_ |= member.rank.has_value();
}

void JobRun::Add(WorkerInfo& info, EventContext& context) {
  if (!has_begun()) mutable_job().set_start_time(context.now);
  const Member& member = Enrol(info);
  if (job().generation() > 0)
    Announce(v1::Event::joined, &member, Who(member) + " is joining", context);
  v1::Prepare& prepare = *context.effects.CommandFor(info.connection).mutable_prepare();
  prepare.set_job_id(job().id());
  prepare.set_run_id(stored_.run_id());
  *prepare.mutable_spec() = job().spec();
  prepare.set_ticket(++info.ticket);
  prepare.set_attached(job().attached());
  prepare.set_folder_bytes(folder_bytes());
  prepare.set_upload_id(stored_.upload_id());
}

bool JobRun::Adopt(const WorkerInfo& info, bool usable, EventContext& context) {
  const v1::Incumbent& incumbent = info.hello.incumbent();
  const bool was_expected = expected_.erase(info.hello.name()) > 0;
  if (incumbent.run_id() != stored_.run_id() || stored_.outcome() != v1::Job::unknown) return false;
  if (incumbent.has_exit()) {
    // It ended while nobody listened.
    if (was_expected || incumbent.exit().result().state() == v1::Job::succeeded) {
      Enrol(info);
      OnExit(info.connection, incumbent.exit(), context);
    }
    return false;
  }
  if (!usable || !active() || !Accepts(info) || size() >= most_workers()) return false;
  if (Gpus().Excludes(info.hello.device(), info.hello.host())) return false;
  Member& member = Enrol(info);
  member.has_state = incumbent.has_state();
  if (incumbent.attached()) mutable_job().set_attached(true);
  // It may still be in a generation that is over.
  broken_ |= member.has_state && ranks_.empty();
  if (!incumbent.ready().empty()) OnReady(member, incumbent.ready(), context);
  return true;
}

void JobRun::Dismiss(ConnectionId connection, EventContext& context) {
  Member& member = members_.at(connection);
  if (std::exchange(member.leaving, true)) return;
  ++leaving_;
  loading_ -= member.ready ? 0 : 1;
  broken_ |= member.rank.has_value();
  if (active() && member.rank)
    Announce(v1::Event::left, &member, Who(member) + " is leaving", context);
  v1::Stop& stop = *context.effects.CommandFor(connection).mutable_stop();
  stop.set_outcome(stored_.outcome());
  stop.set_reason(stored_.outcome() == v1::Job::cancelled ? "the job was cancelled"
                                                          : job().error());
  const auto keeps_state = [](const auto& entry) {
    return entry.second.has_state && !entry.second.leaving;
  };
  if (stored_.outcome() != v1::Job::unknown || !member.has_state ||
      std::any_of(members_.begin(), members_.end(), keeps_state))
    return;
  member.saving = true;
  mutable_job().set_generation(job().generation() + 1);
  stop.set_save(true);
  stop.set_generation(job().generation());
  Changed(context, true);
}

// Those that have not begun go first, and rank 0 last.
void JobRun::ShrinkTo(int workers, EventContext& context) {
  if (size() <= workers) return;
  std::multimap<int, ConnectionId, std::greater<>> by_rank;
  for (const auto& [connection, member] : members_)
    by_rank.emplace(member.rank.value_or(kMaxWorkers), connection);
  for (auto next = by_rank.begin(); size() > workers; ++next) Dismiss(next->second, context);
}

std::vector<ConnectionId> JobRun::OnEvent(ConnectionId connection, const v1::TrainerEvent& event,
                                          EventContext& context) {
  Member& member = members_.at(connection);
  if (event.has_log()) {
    const bool unlabelled = !member.rank && !job().spec().command().empty();
    Log(member.rank, (unlabelled ? Who(member) + ": " : "") + event.log(), context,
        event.standard_error());
  }
  OnCommandEvent(member, event, context);
  if (event.has_ready()) OnReady(member, event.ready(), context);
  if (event.has_exit()) OnExit(connection, event.exit(), context);
  if (event.has_exit() || event.generation() != job().generation() || !member.rank) return {};

  if (const int peer = event.letter().peer();
      event.has_letter() && !broken_ && peer >= 0 && peer < std::ssize(ranks_)) {
    (*context.effects.CommandFor(ranks_[peer]).mutable_letter() = event.letter())
        .set_peer(*member.rank);
  } else if (event.has_plan()) {
    *mutable_job().mutable_plan() = event.plan();
    if (event.plan().mixed_history()) mutable_job().set_exact(false);
    for (auto& [id, other] : members_) other.has_state |= other.rank.has_value();
    if (job().state() == v1::Job::starting) SetState(v1::Job::running, context);
    Changed(context, false);
  } else if (event.has_progress()) {
    OnProgress(event.progress(), context);
  } else if (event.has_times() && event.times().ranks_size() == job().members_size()) {
    for (v1::Member& listed : *mutable_job().mutable_members())
      *listed.mutable_times() = event.times().ranks(listed.rank());
    mutable_job().set_bottleneck(NameBottleneck(job()));
  } else if (event.has_stalled() && !stalled_since_) {
    stalled_since_ = context.now;
    last_symptom_ = absl::StrCat(Who(member), " ", event.stalled());
  } else if (event.has_dispute() && !broken_) {
    return OnDispute(event.dispute(), context);
  }
  return {};
}

void JobRun::OnReady(Member& member, const std::string& digest, EventContext& context) {
  if (member.ready || member.leaving) return;
  if (stored_.content_digest().empty()) stored_.set_content_digest(digest);
  if (digest == stored_.content_digest()) {
    member.ready = true;
    --loading_;
    return;
  }
  const std::string problem = absl::StrCat(
      Who(member), " has other model or data files under the job's paths than the job began with. ",
      "Copy the same files to every host.");
  if (job().generation() == 0) return Fail(problem, context);
  Bar(member, problem, context);
  Dismiss(member.info->connection, context);
}

void JobRun::OnProgress(const v1::Progress& progress, EventContext& context) {
  if (!job().has_first_step_time()) mutable_job().set_first_step_time(context.now);
  if (std::exchange(trained_in_, job().generation()) != job().generation() &&
      job().has_progress()) {
    Log(std::nullopt, absl::StrCat("training again, at step ", progress.step()), context);
  }
  *mutable_job().mutable_progress() = progress;
  history_.AddPoint(job(), context.now);
  if (progress.step() > furthest_step_) {
    furthest_step_ = progress.step();
    crashes_.clear();
    setbacks_ = 0;
    first_cause_.clear();
  }
  Changed(context, false);
}

void JobRun::OnLost(ConnectionId connection, const std::string& how, EventContext& context) {
  const Member& member = members_.at(connection);
  const std::string cause = absl::StrCat(Who(member), " is lost: ", how);
  const bool breaks = RestartsAll() && member.rank && !broken_;
  if (!member.leaving) Announce(v1::Event::lost, &member, cause, context);
  Remove(connection);
  if (breaks) RestartAll(cause, context);
}

void JobRun::OnExit(ConnectionId connection, const v1::TrainerExit& exit, EventContext& context) {
  const Member member = members_.at(connection);
  // A rigid command's ranks fall together, and only the first tells why.
  const bool comes_first =
      !member.leaving && (!RestartsAll() || !member.ready || (member.rank && !broken_));
  Remove(connection);
  for (int i = 0; comes_first && i < exit.traceback_size(); ++i)
    Log(member.rank, exit.traceback(i), context, true);
  if (exit.has_result()) *mutable_job().mutable_result() = exit.result();
  if (exit.result().state() == v1::Job::succeeded) {
    // The model is on disk, whatever else happened meanwhile.
    stored_.set_outcome(v1::Job::unknown);
    Decide(v1::Job::succeeded, "", context);
  } else if (exit.cause() == v1::TrainerExit::job_error) {
    // A file may be wrong on one host only, which is no reason to end a job that is under way.
    const auto elsewhere = [&](const auto& entry) {
      return entry.second.info->hello.host() != member.info->hello.host();
    };
    const bool one_host = std::none_of(members_.begin(), members_.end(), elsewhere);
    const std::string error =
        !job().spec().command().empty() ? absl::StrCat(Who(member), " failed: ", exit.error())
        : one_host                      ? exit.error()
                   : absl::StrCat(exit.error(), " (seen by ", Who(member), ")");
    (member.ready && !exit.joining()) || job().generation() == 0 ? Fail(error, context)
                                                                 : Bar(member, error, context);
  } else if (exit.cause() == v1::TrainerExit::crashed && comes_first) {
    const std::string cause = absl::StrCat(Who(member), " failed: ", exit.error());
    if (RestartsAll()) return RestartAll(cause, context);
    Announce(v1::Event::fault, &member, cause, context);
    if (first_cause_.empty()) first_cause_ = cause;
    if (++crashes_[member.info->hello.name()] > MostRestarts()) Bar(member, first_cause_, context);
  }
}

void JobRun::Bar(const Member& member, const std::string& cause, EventContext& context) {
  barred_.insert(member.info->hello.name());
  if (barred_for_.empty()) barred_for_ = cause;
  Announce(v1::Event::fault, &member,
           absl::StrCat("giving up on worker ", member.info->hello.name(), ": ", cause), context);
}

void JobRun::OnShortage(const std::string& waiting_for, bool for_good, EventContext& context) {
  if (for_good && !barred_.empty()) return Fail(barred_for_, context);
  if (job().waiting_for() == waiting_for) return;
  mutable_job().set_waiting_for(waiting_for);
  Changed(context, false);
}

void JobRun::Scale(const v1::WorkerRange& workers, EventContext& context) {
  *mutable_job().mutable_spec()->mutable_workers() = workers;
  Announce(
      v1::Event::changed, nullptr,
      absl::StrCat("scaled to between ", workers.min(), " and ", Count(workers.max(), "worker")),
      context);
  ShrinkTo(most_workers(), context);
  Changed(context, true);
}

void JobRun::SetPaused(bool paused, EventContext& context) {
  stored_.set_paused(paused);
  if (paused) ShrinkTo(0, context);
  Changed(context, true);
}

// The first outcome stands.
void JobRun::Decide(v1::Job::State outcome, const std::string& error, EventContext& context) {
  if (stored_.outcome() != v1::Job::unknown) return;
  stored_.set_outcome(outcome);
  mutable_job().set_error(outcome == v1::Job::failed ? error : "");
  expected_.clear();
  SetState(v1::Job::stopping, context);
  ShrinkTo(0, context);
}

void JobRun::SetState(v1::Job::State state, EventContext& context) {
  if (job().state() == state) return;
  mutable_job().set_state(state);
  if (state != v1::Job::queued && state != v1::Job::waiting) mutable_job().clear_waiting_for();
  if (IsFinal(state)) mutable_job().set_end_time(context.now);
  if (IsFinal(state) && !std::exchange(folder_, {}).empty())
    context.effects.folders.emplace_back(job().id(), "");
  if (IsFinal(state) || state == v1::Job::paused || state == v1::Job::waiting) {
    Announce(
        v1::Event::changed, nullptr,
        absl::StrCat(v1::Job::State_Name(state), job().error().empty() ? "" : ": ", job().error()),
        context);
  }
  Changed(context, true);
}

std::string JobRun::Who(const Member& member) {
  const v1::Hello& hello = member.info->hello;
  return absl::StrCat("worker ", hello.name(), " (",
                      member.rank ? absl::StrCat("rank ", *member.rank, " ") : "", "on ",
                      hello.host(), ")");
}

void JobRun::Log(std::optional<int> rank, const std::string& text, EventContext& context,
                 bool standard_error) {
  v1::LogLine line;
  line.set_time(context.now);
  line.set_standard_error(standard_error);
  line.set_text(Printable(text.substr(0, kLongestLogLine)));
  if (rank) {
    line.set_rank(*rank);
  } else {
    context.effects.notes.push_back(absl::StrCat("job ", job().id(), ": ", line.text()));
  }
  history_.log.Add(std::move(line), kMaxLogLines);
  Changed(context, false);
}

void JobRun::Announce(v1::Event::Kind kind, const Member* member, const std::string& text,
                      EventContext& context) {
  Log(std::nullopt, text, context);
  const std::string worker = member != nullptr ? member->info->hello.name() : "";
  history_.events.Add(context.Announce(kind, job().id(), worker, history_.log.items.back().text()),
                      kMaxEvents);
}

void JobRun::Changed(EventContext& context, bool store) {
  ++revision_;
  unstored_ |= store;
  context.effects.jobs_changed = true;
}

}  // namespace ddp::coordinator
