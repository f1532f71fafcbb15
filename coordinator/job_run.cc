#include "coordinator/job_run.h"

#include "common/job_check.h"
#include "common/text.h"

namespace ddp {
namespace {

constexpr size_t kMostLogLines = 2000;
constexpr size_t kLongestLogLine = 2000;

}  // namespace

JobRun::JobRun(const std::string& id, const v1::JobSpec& spec, Turn& turn) {
  job_.set_id(id);
  job_.set_state(v1::Job::queued);
  *job_.mutable_spec() = spec;
  job_.set_submit_time(turn.now);
  job_.set_exact(spec.reduction() == "exact");
  Log(std::nullopt, "submitted as " + spec.name(), turn);
}

void JobRun::Describe(int64_t& next_line, v1::JobUpdate& update) const {
  *update.mutable_job() = job_;
  for (next_line = std::max(next_line, dropped_lines_);
       next_line < dropped_lines_ + std::ssize(log_); ++next_line) {
    *update.add_log() = log_[next_line - dropped_lines_];
  }
}

void JobRun::SetWaitingFor(const std::string& reason, Turn& turn) {
  if (job_.waiting_for() == reason) return;
  job_.set_waiting_for(reason);
  Changed(turn);
}

void JobRun::Start(const std::vector<const Seat*>& seats, Turn& turn) {
  ++generation_;
  job_.set_state(v1::Job::starting);
  job_.clear_waiting_for();
  job_.set_start_time(turn.now);
  live_trainers_ = static_cast<int>(seats.size());
  int host_first = 0;
  int host_end = 0;
  for (int rank = 0; rank < live_trainers_; ++rank) {
    const v1::Hello& hello = seats[rank]->hello;
    if (rank == host_end) host_first = rank;
    while (host_end < live_trainers_ && seats[host_end]->hello.host_id() == hello.host_id())
      ++host_end;
    trainers_.emplace_back(seats[rank]->connection);
    if (hello.device().fingerprint() != seats[0]->hello.device().fingerprint())
      job_.set_exact(false);

    v1::Member& member = *job_.add_members();
    member.set_rank(rank);
    member.set_worker(hello.name());
    member.set_host(hello.host());
    member.set_device(hello.device().description());
    member.set_why_cpu(hello.device().why_cpu());

    v1::Assignment& assignment = *turn.effects.CommandFor(seats[rank]->connection).mutable_start();
    assignment.set_job_id(job_.id());
    assignment.set_generation(generation_);
    *assignment.mutable_spec() = job_.spec();
    assignment.set_rank(rank);
    assignment.set_world_size(live_trainers_);
    assignment.set_host_first_rank(host_first);
    assignment.set_host_size(host_end - host_first);
    assignment.set_address(hello.address());
  }
  Log(std::nullopt, "starting on " + Count(live_trainers_, "worker"), turn);
}

void JobRun::OnEvent(int rank, const v1::TrainerEvent& event, Turn& turn) {
  switch (event.kind_case()) {
    case v1::TrainerEvent::kLetter:
      if (const int peer = event.letter().peer();
          peer >= 0 && peer < std::ssize(trainers_) && trainers_[peer]) {
        v1::Letter& letter = *turn.effects.CommandFor(*trainers_[peer]).mutable_letter() =
            event.letter();
        letter.set_peer(rank);
      }
      return;
    case v1::TrainerEvent::kPlan:
      *job_.mutable_plan() = event.plan();
      if (job_.state() == v1::Job::starting) job_.set_state(v1::Job::running);
      return Changed(turn);
    case v1::TrainerEvent::kProgress:
      if (!job_.has_first_step_time()) job_.set_first_step_time(turn.now);
      *job_.mutable_progress() = event.progress();
      return Changed(turn);
    case v1::TrainerEvent::kLog:
      return Log(rank, event.log(), turn);
    case v1::TrainerEvent::kExit:
      return OnExit(rank, event.exit(), turn);
    case v1::TrainerEvent::KIND_NOT_SET:
      return;
  }
}

void JobRun::OnLost(int rank, const std::string& how, Turn& turn) {
  v1::TrainerExit exit;
  exit.set_cause(v1::TrainerExit::crashed);
  exit.set_error(how);
  OnExit(rank, exit, turn);
}

void JobRun::OnExit(int rank, const v1::TrainerExit& exit, Turn& turn) {
  trainers_[rank].reset();
  --live_trainers_;
  if (exit.has_result()) *job_.mutable_result() = exit.result();
  if (exit.result().state() == v1::Job::succeeded) {
    // The model is on disk, whatever else happened meanwhile.
    outcome_ = v1::Job::succeeded;
    error_is_symptom_ = false;
    job_.clear_error();
  } else if (exit.cause() == v1::TrainerExit::job_error) {
    // A file may be wrong on one host only.
    const bool one_host = job_.members(0).host() == job_.members().rbegin()->host();
    Fail(one_host ? exit.error() : absl::StrCat(exit.error(), " (seen by ", Who(rank), ")"), turn);
  } else if (exit.cause() != v1::TrainerExit::finished) {
    const bool symptom = exit.cause() != v1::TrainerExit::crashed;
    Stop(v1::Job::failed, absl::StrCat(Who(rank), " failed: ", exit.error()), symptom, turn);
  }
  EndIfEmpty(turn);
}

void JobRun::Stop(v1::Job::State outcome, const std::string& error, bool symptom, Turn& turn) {
  if (outcome_ != v1::Job::unknown) {
    if (error_is_symptom_ && !symptom && outcome == v1::Job::failed) {
      job_.set_error(error);
      error_is_symptom_ = false;
    }
    return;
  }
  outcome_ = outcome;
  error_is_symptom_ = symptom;
  job_.set_state(v1::Job::stopping);
  job_.clear_waiting_for();
  if (outcome == v1::Job::failed) job_.set_error(error);
  for (const std::optional<ConnectionId>& trainer : trainers_) {
    if (!trainer) continue;
    v1::Stop& stop = *turn.effects.CommandFor(*trainer).mutable_stop();
    stop.set_outcome(outcome);
    stop.set_reason(error);
  }
  Changed(turn);
  EndIfEmpty(turn);
}

void JobRun::EndIfEmpty(Turn& turn) {
  if (live_trainers_ > 0 || IsFinal(job_.state())) return;
  if (outcome_ == v1::Job::unknown) return Fail("the trainers ended without a result", turn);
  job_.set_state(outcome_);
  job_.set_end_time(turn.now);
  Log(std::nullopt,
      absl::StrCat(v1::Job::State_Name(outcome_), job_.error().empty() ? "" : ": ", job_.error()),
      turn);
}

std::string JobRun::Who(int rank) const {
  const v1::Member& member = job_.members(rank);
  return absl::StrCat("worker ", member.worker(), " (rank ", rank, " on ", member.host(), ")");
}

void JobRun::Log(std::optional<int> rank, const std::string& text, Turn& turn) {
  if (log_.size() == kMostLogLines) {
    log_.pop_front();
    ++dropped_lines_;
  }
  v1::LogLine& line = log_.emplace_back();
  line.set_time(turn.now);
  line.set_text(Printable(text.substr(0, kLongestLogLine)));
  if (rank) {
    line.set_rank(*rank);
  } else {
    turn.effects.notes.push_back(absl::StrCat("job ", job_.id(), " ", line.text()));
  }
  Changed(turn);
}

void JobRun::Changed(Turn& turn) {
  ++revision_;
  turn.effects.jobs_changed = true;
}

}  // namespace ddp
