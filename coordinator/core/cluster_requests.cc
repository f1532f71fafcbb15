// What people ask a Cluster to do.

#include <algorithm>

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "coordinator/core/cluster.h"

namespace ddp::coordinator {
namespace {

constexpr size_t kMaxUnfinishedJobs = 1000;
constexpr size_t kLongestRequestId = 4096;

// A key that only a later release knows must not be dropped silently.
absl::Status CheckAllKnown(v1::JobSpec& spec) {
  const size_t bytes = spec.ByteSizeLong();
  spec.DiscardUnknownFields();
  if (spec.ByteSizeLong() == bytes) return absl::OkStatus();
  return absl::FailedPreconditionError("the job has a key that this coordinator (" DDP_VERSION
                                       ") does not know. Upgrade the coordinator.");
}

absl::Status CheckWithinLimit(const v1::StoredJob& row, const v1::WorkerRange& workers) {
  if (!row.has_owner_max_workers() || workers.min() <= row.owner_max_workers())
    return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("workers: the token of ", row.job().owner(), " allows ",
                   Count(row.owner_max_workers(), "worker"),
                   ". Ask for fewer, or ask an admin for another token."));
}

}  // namespace

absl::Status Cluster::CheckRoomFor(const v1::JobSpec& spec) const {
  const auto has_gpu = [](const auto& entry) {
    return entry.second.info.hello.device().kind() == "cuda";
  };
  if (spec.device() == "cuda" && std::none_of(workers_.begin(), workers_.end(), has_gpu)) {
    return absl::FailedPreconditionError(
        "device is cuda, but no worker has a GPU. Start a worker on one, or set device to auto or "
        "cpu.");
  }
  const auto allows = [](const auto& entry) { return entry.second.info.hello.allows_commands(); };
  if (!spec.command().empty() && !workers_.empty() &&
      std::none_of(workers_.begin(), workers_.end(), allows)) {
    return absl::FailedPreconditionError(
        "no worker runs commands. Start one with --allow-commands, or run with --local N.");
  }
  for (const Job* run : unfinished_) {
    if (!spec.resume() || spec.output().empty() || run->job().spec().output() != spec.output())
      continue;
    return absl::FailedPreconditionError(absl::StrCat("output: job ", run->job().id(),
                                                      " is still using ", spec.output(),
                                                      ". Cancel it first, or let it finish."));
  }
  if (unfinished_.size() < kMaxUnfinishedJobs) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the queue is full at ", WithCommas(kMaxUnfinishedJobs), " jobs. Cancel some, or wait."));
}

// From the owner's latest job that trained in the same output. Outputs that have their owner's name
// are guarded by the workers too.
absl::Status Cluster::InheritCheckpoint(v1::StoredJob& row) const {
  const v1::JobSpec& spec = row.job().spec();
  if (!spec.resume() || spec.output().empty()) return absl::OkStatus();
  const Job* foreign = nullptr;
  for (auto entry = jobs_.rbegin(); entry != jobs_.rend(); ++entry) {
    const Job& earlier = entry->second;
    if (earlier.job().spec().output() != spec.output() || !earlier.job().has_plan()) continue;
    if (earlier.job().owner() != row.job().owner() && !row.by_admin()) {
      if (!earlier.job().owner().empty()) foreign = &earlier;
      continue;
    }
    if (spec.ship() && !earlier.stored().checkpoint().artifact().empty())
      (*row.mutable_checkpoint() = earlier.stored().checkpoint()).clear_required();
    return absl::OkStatus();
  }
  if (foreign == nullptr) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat(
      "output: ", spec.output(), " is that of job ", foreign->job().id(), ", which belongs to ",
      Quoted(foreign->job().owner()), ". Choose another folder, or ask them to resume it."));
}

absl::StatusOr<v1::Job> Cluster::Submit(const v1::SubmitJobRequest& request, EventContext& context,
                                        const Submitter& owner, const std::string& folder_id) {
  if (request.request_id().size() > kLongestRequestId)
    return BadInput("request_id is longer than ", kLongestRequestId, " bytes.");
  if (const Job* earlier = FindRepeated(request, owner.name)) return earlier->job();
  v1::StoredJob row;
  v1::Job& job = *row.mutable_job();
  v1::JobSpec& spec = *job.mutable_spec() = request.spec();
  DDP_RETURN_IF_ERROR(CheckAllKnown(spec));
  if (const std::optional<JobProblem> problem = CheckJob(spec)) return BadInput(problem->message);
  if ((spec.ship() && !spec.command().empty()) != request.has_folder())
    return BadInput("a request has a folder if, and only if, its job has ship and a command.");
  if (!request.upload_id().empty() && (!spec.ship() || !spec.command().empty()))
    return BadInput("upload_id is for a job with ship and a model.");
  if (!spec.requirements().empty() && spec.requirements_lock().empty())
    return BadInput(
        "requirements has not been resolved. Submit the job with ddpctl, or give requirements_lock "
        "too.");
  job.set_owner(owner.name);
  row.set_by_admin(owner.is_admin);
  if (owner.max_workers) row.set_owner_max_workers(*owner.max_workers);
  DDP_RETURN_IF_ERROR(CheckWithinLimit(row, spec.workers()));
  if (owner.max_priority && spec.priority() > *owner.max_priority) {
    return absl::PermissionDeniedError(
        absl::StrCat("priority: the token of ", owner.name, " allows at most ", *owner.max_priority,
                     ". Set priority to that, or ask an admin for another token."));
  }
  DDP_RETURN_IF_ERROR(CheckRoomFor(spec));
  DDP_RETURN_IF_ERROR(InheritCheckpoint(row));

  const int64_t number = jobs_.empty() ? 1 : jobs_.rbegin()->first + 1;
  job.set_id(absl::StrCat(number));
  job.set_state(v1::Job::queued);
  job.set_submit_time(context.now);
  job.set_exact(spec.reduction() == "exact");
  row.set_upload_id(request.has_folder() ? folder_id : request.upload_id());
  row.set_request_id(request.request_id());
  row.set_run_id(absl::StrCat(number, ".", static_cast<int64_t>(context.now * 1e6)));
  Job& run =
      jobs_.try_emplace(number, std::move(row), context.now, heartbeat_timeout_).first->second;
  run.record().Log(std::nullopt, "submitted as " + run.job().spec().name(), context);
  unfinished_.push_back(&run);
  Reschedule(context);
  return run.job();
}

absl::StatusOr<Job*> Cluster::FindUnfinished(const std::string& id) {
  DDP_ASSIGN_OR_RETURN(const Job* run, Find(id));
  const auto found = std::find(unfinished_.begin(), unfinished_.end(), run);
  if (found != unfinished_.end()) return *found;
  return absl::FailedPreconditionError(
      absl::StrCat("job ", id, run->job().state() == v1::Job::cancelled ? " was " : " has already ",
                   v1::Job::State_Name(run->job().state()), "."));
}

absl::StatusOr<v1::Job> Cluster::Cancel(const std::string& id, EventContext& context,
                                        bool interrupt) {
  DDP_ASSIGN_OR_RETURN(const Job* found, Find(id));
  if (found->job().state() == v1::Job::cancelled) return found->job();
  DDP_ASSIGN_OR_RETURN(Job * run, FindUnfinished(id));
  run->Cancel(context, interrupt);
  Reschedule(context);
  return run->job();
}

absl::StatusOr<v1::Job> Cluster::Scale(const std::string& id, const v1::WorkerRange& workers,
                                       EventContext& context, bool force) {
  DDP_ASSIGN_OR_RETURN(Job * run, FindUnfinished(id));
  v1::JobSpec spec = run->job().spec();
  *spec.mutable_workers() = workers;
  if (const std::optional<JobProblem> problem = CheckJob(spec)) return BadInput(problem->message);
  DDP_RETURN_IF_ERROR(CheckWithinLimit(run->stored(), spec.workers()));
  if (!force && (spec.workers().min() != run->size() || spec.workers().max() != run->size()))
    DDP_RETURN_IF_ERROR(run->CheckCanRegroup());
  run->Scale(spec.workers(), force, context);
  Reschedule(context);
  return run->job();
}

absl::StatusOr<v1::Job> Cluster::SetPaused(const std::string& id, bool paused,
                                           EventContext& context, bool force) {
  DDP_ASSIGN_OR_RETURN(Job * run, FindUnfinished(id));
  if (paused && !force) DDP_RETURN_IF_ERROR(run->CheckCanRegroup());
  run->SetPaused(paused, force, context);
  Reschedule(context);
  return run->job();
}

absl::StatusOr<v1::Job> Cluster::Migrate(const std::string& id, EventContext& context, bool force) {
  DDP_ASSIGN_OR_RETURN(Job * run, FindUnfinished(id));
  const auto is_another = [&](const auto& entry) {
    return IsUsable(entry.second) && run->CouldMigrateTo(entry.second.info.hello);
  };
  if (std::ranges::none_of(workers_, is_another)) {
    return absl::FailedPreconditionError(
        absl::StrCat("no worker that could take job ", id,
                     " has another fingerprint than it, so there is nowhere to move it to. `ddpctl "
                     "workers` lists them."));
  }
  if (!force) DDP_RETURN_IF_ERROR(run->CheckCanRegroup());
  run->Migrate(force, context);
  Reschedule(context);
  return run->job();
}

absl::StatusOr<v1::Job> Cluster::AskWhere(const std::string& id, EventContext& context) {
  DDP_ASSIGN_OR_RETURN(Job * run, FindUnfinished(id));
  run->AskWhere(context);
  return run->job();
}

absl::StatusOr<v1::Worker> Cluster::Drain(const std::string& name, bool undo, EventContext& context,
                                          bool force) {
  if (!by_name_.contains(name)) {
    return absl::NotFoundError(
        absl::StrCat("there is no worker ", Quoted(name), ". `ddpctl workers` lists the names."));
  }
  Worker& worker = workers_.at(by_name_.at(name));
  worker.refusal.clear();
  if (undo) {
    Uncordon(name, context);
  } else if (!cordoned_.contains(name)) {
    if (worker.job != nullptr && !force) DDP_RETURN_IF_ERROR(worker.job->CheckCanRegroup());
    Cordon(worker, v1::Worker::drained, force, context);
  } else if (worker.job != nullptr && force) {
    worker.job->Dismiss(worker.info.connection, force, context);
  }
  Reschedule(context);
  return Describe(worker);
}

}  // namespace ddp::coordinator
