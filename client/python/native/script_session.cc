#include "client/python/native/script_session.h"

#include <cstdlib>

#include <absl/strings/str_join.h>

#include "common/base/text.h"
#include "common/os/pages.h"
#include "worker/runtime/elastic/consistency.h"

namespace ddp::python {

ScriptSession::ScriptSession(runtime::SupervisorLink* link, runtime::RunSettings settings,
                             runtime::NamedTexts description, v1::TrainingPlan plan,
                             double balance_seconds)
    : link_(link != nullptr ? *link : solo_),
      session_(link_, std::move(settings)),
      lockstep_(session_, std::move(description)),
      plan_(std::move(plan)),
      library_(plan_.transport()),
      balance_seconds_(balance_seconds) {}

void ScriptSession::BeginNextJob(runtime::RunSettings settings, runtime::NamedTexts description,
                                 v1::TrainingPlan plan, double balance_seconds) {
  if (std::exchange(finished_, false)) ReportReady();  // That takes the farewell back.
  *plan.mutable_warnings() = plan_.warnings();
  plan.set_mixed_history(plan.mixed_history() || plan_.mixed_history());
  plan_ = std::move(plan);
  library_ = plan_.transport();
  next_description_ = std::move(description);
  balance_seconds_ = balance_seconds;
  balancer_.reset();
  announced_for_ = {};
  step_ = 0;
  has_loop_ = false;
  session_.Reopen(std::move(settings));
  lockstep_.BeginNextJob();
}

void ScriptSession::ReportReady() {
  v1::TrainerEvent ready;
  ready.set_ready("");
  link_.Report(ready);
}

absl::StatusOr<runtime::SavedState> ScriptSession::Enter(const Snapshot& snapshot) {
  const bool is_first = !lockstep_.has_entered();
  if (is_first) ReportReady();
  DDP_ASSIGN_OR_RETURN(
      runtime::SavedState state,
      is_first ? lockstep_.Enter(snapshot) : lockstep_.EnterNextJob(snapshot, next_description_));
  first_step_ = state.header.steps();
  DDP_RETURN_IF_ERROR(FollowLead());
  return state;
}

absl::Status ScriptSession::Admit(const Snapshot& snapshot) {
  DDP_RETURN_IF_ERROR(lockstep_.Admit(snapshot));
  return FollowLead();
}

absl::Status ScriptSession::Commit(const std::function<absl::Status()>& attempt) {
  DDP_RETURN_IF_ERROR(lockstep_.Commit(attempt));
  return FollowLead();
}

absl::Status ScriptSession::FollowLead() {
  if (finished_ || !lockstep_.has_entered() || lockstep_.is_behind()) return absl::OkStatus();
  // If a later generation has the output, this rank will hear of that.
  if (absl::Status status = session_.FollowLead(); !status.ok())
    return runtime::IsPeerLost(status) ? absl::OkStatus() : status;
  const std::tuple now = {session_.generation(), session_.members().size(), plan_.total_steps()};
  if (!session_.is_connected() || std::exchange(announced_for_, now) == now)
    return absl::OkStatus();
  plan_.set_workers(static_cast<int>(session_.members().size()));
  plan_.set_transport(library_.empty() || plan_.workers() == 1 ? session_.group().Describe()
                                                               : library_);
  plan_.set_generation(session_.generation());
  plan_.set_first_step(step_);
  PublishPlan();
  return absl::OkStatus();
}

runtime::LoadBalancer& ScriptSession::Balancer() {
  const std::pair now = {session_.generation(), session_.members().size()};
  if (std::exchange(balanced_for_, now) != now || !balancer_) {
    const int64_t batch = plan_.steps_per_epoch() == 1 ? plan_.last_batch() : plan_.global_batch();
    const BatchSplit full = {batch, plan_.micro_batch()};
    return balancer_.emplace(runtime::LoadBalancer::Options{
        .full_batch = full, .ranks = static_cast<int>(now.second), .seconds = balance_seconds_});
  }
  return *balancer_;
}

std::vector<Range> ScriptSession::Shares(int64_t micro_batches) {
  if (lockstep_.Ranks().size() == 1) return {{0, micro_batches}};
  return BatchSplit{micro_batches, 1}.ShareOut(Balancer().costs());
}

absl::StatusOr<std::vector<v1::RankReport>> ScriptSession::GatherBackward(v1::RankReport own) {
  own.set_has_notice(Notice().has_value());
  own.mutable_times()->set_peak_resident_bytes(PeakResidentBytes());
  own.set_wants_check(session_.checkpoints().IsOverdue());
  DDP_ASSIGN_OR_RETURN(auto reports, lockstep_.AllGather("job.backward", std::move(own)));
  someone_has_notice_ = std::ranges::any_of(reports, &v1::RankReport::has_notice);
  if (reports.size() == session_.members().size()) {
    Balancer().Observe(reports);
    if (session_.leads()) session_.recorder().PostTimes(Balancer().times());
  }
  return reports;
}

// A difference that a rank has seen stands, even if the attempt is made again without that peer.
absl::Status ScriptSession::CheckReplicas(
    const std::string& activity,
    const std::function<absl::StatusOr<runtime::NamedTexts>()>& digests) {
  absl::Status verdict;
  const auto compare = [&]() -> absl::Status {
    const std::vector<int> ranks = lockstep_.Ranks();
    if (ranks.size() == 1) return absl::OkStatus();
    v1::RankReport own;
    DDP_ASSIGN_OR_RETURN(*own.mutable_digests(), digests());
    own.set_has_checkpoint(session_.leads() && session_.checkpoints().HasAny());
    own.set_first_step(first_step_);
    DDP_ASSIGN_OR_RETURN(const auto reports, lockstep_.AllGather(activity, std::move(own)));
    verdict.Update(Explain(ranks, reports));
    return absl::OkStatus();
  };
  DDP_RETURN_IF_ERROR(Commit(compare));
  return verdict;
}

// Ranks that began together and agreed at a checkpoint may have met a fault of the hardware, and go
// back there. If one joined later, the likely cause is state that it did not get, and a restart
// would hide that by taking the state from all.
absl::Status ScriptSession::Explain(const std::vector<int>& ranks,
                                    std::span<const v1::RankReport> reports) {
  const std::optional<runtime::Divergence> found = runtime::FindDivergence(ranks, reports);
  if (!found) return absl::OkStatus();
  const std::string message = absl::StrCat(
      found->name, " differs between ranks ", ranks[0], " and ", found->other, " after step ",
      step_,
      found->outvoted.empty()
          ? ""
          : "; all agree but rank " + absl::StrJoin(found->outvoted, " and rank "),
      ". Outside the loss function, every rank must do the same; give what the loop remembers from "
      "step to step to job.track.");
  const bool began_together = std::ranges::all_of(
      reports, [this](const v1::RankReport& report) { return report.first_step() == first_step_; });
  if (!reports[0].has_checkpoint() || !began_together) return BadInput(message);
  if (session_.leads())
    session_.recorder().Warn("the ranks' weights differ; going back to the last checkpoint");
  return absl::AbortedError(message);
}

bool ScriptSession::AddWarning(const std::string& text) {
  if (std::ranges::count(plan_.warnings(), Printable(text)) > 0) return false;
  plan_.add_warnings(Printable(text));
  PublishPlan();
  return true;
}

void ScriptSession::PublishPlan() {
  session_.recorder().SetPlan(plan_);
  if (has_loop_ && !lockstep_.has_joiners()) session_.recorder().AnnouncePlan();
}

absl::Status ScriptSession::BeginLoop(int64_t total_steps) {
  plan_.set_total_steps(total_steps);
  if (!std::exchange(has_loop_, true)) announced_for_ = {};
  clock_ = {};
  return FollowLead();
}

void ScriptSession::BeginStep(int64_t step, int64_t epoch, int64_t samples) {
  lockstep_.BeginStep(step_ = step);
  session_.recorder().Record(
      [=, seconds = std::exchange(clock_, {}).Seconds()](runtime::RunHistory& history) {
        history.BeginStep(step, epoch, samples, static_cast<double>(samples));
        history.seconds += seconds;
      });
}

void ScriptSession::AddLoss(double mean) {
  session_.recorder().Record(
      [mean, seconds = std::exchange(clock_, {}).Seconds()](runtime::RunHistory& history) {
        history.AddLoss(mean, mean * history.step_weight);
        history.seconds += seconds;
      });
}

void ScriptSession::LoadHistory(runtime::RunHistory history) {
  step_ = history.latest.step;
  clock_ = {};
  session_.recorder().Rewrite([loaded = std::move(history)](auto& own) { own = loaded; });
}

absl::Status ScriptSession::SaveCheckpoint(const Snapshot& snapshot,
                                           std::optional<int64_t> best_step, bool is_manifest) {
  if (!session_.writes_checkpoints() || finished_) return absl::OkStatus();
  session_.checkpoints().AwaitIdle();  // So that there is one copy of the state at most.
  DDP_ASSIGN_OR_RETURN(runtime::SavedState state, snapshot());
  state.header.set_is_manifest(is_manifest);
  session_.SaveCheckpoint(std::move(state), {best_step});
  return absl::OkStatus();
}

// Every rank makes the result, since any may lead by the time that all have committed it.
absl::Status ScriptSession::Finish(const std::string& digest,
                                   const runtime::RunRecorder::WriteModel& write_model) {
  v1::JobResult findings;
  findings.set_weights_digest(digest);
  const auto write = [&] {
    DDP_RETURN_IF_ERROR(FollowLead());
    session_.checkpoints().AwaitIdle();
    const absl::Status written = session_.recorder().Succeed(findings, write_model);
    return &link_ == &solo_ && !written.ok() ? BadInput(written.message()) : written;
  };
  DDP_RETURN_IF_ERROR(lockstep_.Commit(write));
  finished_ = true;
  lockstep_.set_alone(true);
  if (session_.leads()) {
    link_.ReportExit(v1::TrainerExit::finished, "",
                     session_.recorder().End(v1::Job::succeeded, ""));
  } else {
    link_.ReportExit(v1::TrainerExit::unknown, "", std::nullopt);
  }
  return absl::OkStatus();
}

void ScriptSession::FailIfExitStatusIsBad() {
  struct Written {
    std::shared_ptr<runtime::OutputFolder> output;
    v1::JobResult result;
  };
  const auto correct = [](int status, void* given) {
    const std::unique_ptr<Written> written(static_cast<Written*>(given));
    if (status == 0) return;
    written->result.set_state(v1::Job::failed);
    written->result.set_error(absl::StrCat("the script exited with status ", status));
    runtime::WriteResultFile(*written->output, written->result).IgnoreError();
  };
  const std::optional<v1::JobResult> result = session_.recorder().End(v1::Job::succeeded, "");
  if (session_.output() != nullptr && result)
    on_exit(correct, new Written{session_.output(), *result});
}

void ScriptSession::Fail(const std::string& error) {
  session_.checkpoints().AwaitIdle();
  session_.recorder().End(v1::Job::failed, Printable(error));
  link_.ReportExit(v1::TrainerExit::job_error, "", std::nullopt, session_.was_refused());
}

void ScriptSession::ReportLeaving(const absl::Status& why) {
  session_.checkpoints().AwaitIdle();
  session_.recorder().Flush();
  link_.ReportExit(absl::IsAborted(why) ? v1::TrainerExit::crashed : v1::TrainerExit::stopped,
                   Printable(why.message()), std::nullopt);
}

}  // namespace ddp::python
