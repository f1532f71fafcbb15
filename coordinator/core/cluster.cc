#include "coordinator/core/cluster.h"

#include <algorithm>
#include <limits>

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "common/net/endpoint.h"
#include "coordinator/core/scheduler.h"

namespace ddp::coordinator {
namespace {

constexpr int64_t kMaxBytesOfAllLogs = 40 << 20;
constexpr Seconds kDay = 86'400;
constexpr size_t kMaxLostWorkers = 100;
constexpr size_t kLargestHello = 4096;

// Ticks further apart than this mean that the coordinator itself was suspended.
constexpr Seconds kLongestTick = 1;

// Workers that join in a crowd are scheduled together, which keeps the cost of a crowd linear.
constexpr Seconds kShortestScheduleGap = 0.05;

void Tell(v1::Event::Kind kind, const std::string& worker, const std::string& what,
          EventContext& context) {
  const std::string text = Printable(absl::StrCat("worker ", worker, " ", what));
  context.effects.notes.push_back(text);
  context.Announce(kind, "", worker, text);
}

absl::Status CheckHello(const v1::Hello& hello) {
  if (hello.name().empty() || hello.host_id().empty() || hello.device().kind().empty() ||
      hello.ByteSizeLong() > kLargestHello) {
    return BadInput("a worker must first send a Hello with its name, host and device, in at most ",
                    kLargestHello, " bytes");
  }
  if (hello.protocol() >= kOldestWorkerProtocol && hello.protocol() <= kWorkerProtocol)
    return absl::OkStatus();
  return BadInput("the worker speaks protocol ", hello.protocol(),
                  ", and the coordinator (" DDP_VERSION ") speaks ", kWorkerProtocol,
                  ". Upgrade the ",
                  hello.protocol() < kWorkerProtocol ? "worker." : "coordinator.");
}

}  // namespace

Cluster::Cluster(Seconds heartbeat_timeout, StoredCluster stored, Seconds now, Retention retention)
    : heartbeat_timeout_(heartbeat_timeout),
      retention_(retention),
      cordoned_(std::move(stored.cordoned)),
      newcomers_(true) {
  for (v1::StoredJob& row : stored.jobs) {
    const int64_t number = std::atoll(row.job().id().c_str());
    Job& run = jobs_.try_emplace(number, std::move(row), now, heartbeat_timeout).first->second;
    if (!IsFinal(run.job().state())) unfinished_.push_back(&run);
    run.record().ArchiveIfOld(std::numeric_limits<Seconds>::max());
  }
}

void Cluster::OnMessage(ConnectionId connection, const v1::WorkerMessage& message,
                        EventContext& context) {
  const auto found = workers_.find(connection);
  if (found == workers_.end()) {
    const absl::Status admitted = Admit(connection, message.hello(), context);
    if (!admitted.ok()) context.effects.closes.push_back({connection, admitted});
    return;
  }
  Worker& worker = found->second;
  worker.info.last_seen = context.now;
  if (message.has_gpu_health()) worker.gpu_health = message.gpu_health();
  if (message.has_report()) OnReport(worker, message.report(), context);
  if (message.leaving()) {
    worker.leaving = true;
    if (worker.job != nullptr) worker.job->Dismiss(connection, /*force=*/true, context);
    Reschedule(context);
  }
}

absl::Status Cluster::Admit(ConnectionId connection, const v1::Hello& hello,
                            EventContext& context) {
  DDP_RETURN_IF_ERROR(CheckHello(hello));
  const bool replaces = by_name_.contains(hello.name());
  if (replaces) {
    const ConnectionId old = by_name_.at(hello.name());
    if (workers_.at(old).info.hello.incarnation() != hello.incarnation()) {
      return absl::AlreadyExistsError(absl::StrCat(
          "another worker is called ", Quoted(hello.name()), ". Choose another --name"));
    }
    context.effects.closes.push_back({old, absl::AbortedError("the worker connected again")});
    Drop(old, "its connection broke", context, /*may_return=*/true);
  }
  for (const auto& [id, other] : workers_) {
    // Containers on one host do not see each other's locks.
    if (hello.device().uuid().empty()) break;
    if (other.info.hello.device().uuid() != hello.device().uuid()) continue;
    return absl::AlreadyExistsError(absl::StrCat("worker ", other.info.hello.name(),
                                                 " already owns ", hello.device().uuid(),
                                                 ". Run one worker a GPU"));
  }
  Worker& worker =
      workers_[connection] = {.info = {connection, hello, hello.incumbent().ticket(), context.now}};
  by_name_[hello.name()] = connection;
  std::erase_if(lost_, [&](const v1::Worker& lost) { return lost.name() == hello.name(); });
  v1::CoordinatorMessage welcome;
  welcome.mutable_welcome()->set_heartbeat_timeout_seconds(heartbeat_timeout_);
  const size_t welcome_at = context.effects.sends.size();
  context.effects.sends.push_back({connection, welcome});
  bool concerns_a_job = false;
  for (Job* run : unfinished_) {
    concerns_a_job |=
        run->awaits_its_workers() || run->stored().run_id() == hello.incumbent().run_id();
    if (run->Adopt(worker.info, IsUsable(worker), context)) worker.job = run;
  }
  context.effects.sends[welcome_at].message.mutable_welcome()->set_keep_trainer(worker.job !=
                                                                                nullptr);
  Tell(v1::Event::joined, hello.name(),
       absl::StrCat("joined from ", hello.address(), " with ", hello.device().description()),
       context);
  newcomers_ = true;
  if (context.now - last_schedule_ >= kShortestScheduleGap) {
    Reschedule(context);
  } else if (concerns_a_job || replaces) {
    Reconcile(context);
  }
  return absl::OkStatus();
}

void Cluster::OnReport(Worker& worker, const v1::Report& report, EventContext& context) {
  Job* run = worker.job;
  if (run == nullptr || report.ticket() != worker.info.ticket) return;
  const v1::TrainerEvent& event = report.event();
  v1::Device& device = *worker.info.hello.mutable_device();
  if (event.has_device() && event.device().fingerprint() != device.fingerprint()) {
    device.set_fingerprint(Printable(event.device().fingerprint().substr(0, kLargestHello)));
    device.set_failed_probe(event.device().failed_probe());
    Tell(v1::Event::changed, worker.info.hello.name(),
         "now has the fingerprint " + device.fingerprint(), context);
  }
  for (const ConnectionId culprit : run->OnEvent(worker.info.connection, event, context)) {
    Cordon(workers_.at(culprit), v1::Worker::quarantined, /*force=*/true, context);
  }
  if (event.has_refusal() && !IsUsable(worker) && !run->IsLeaving(worker.info.connection) &&
      !worker.leaving) {
    worker.refusal = run->job().refusal();
    Uncordon(worker.info.hello.name(), context);
  }
  if (event.has_exit()) worker.job = nullptr;
  // An elastic job should get all of an ending job's workers, not just the first to leave it.
  const bool frees_a_worker = event.has_exit() && run->stored().outcome() == v1::Job::unknown;
  if (frees_a_worker || event.has_dispute() || event.has_refusal() || event.lacks_checkpoint())
    return Reschedule(context);
  run->Reconcile(context);
  if (IsFinal(run->job().state())) Reschedule(context);
}

void Cluster::Cordon(Worker& worker, v1::Worker::State state, bool force, EventContext& context) {
  cordoned_[worker.info.hello.name()] = state;
  context.effects.cordons.emplace_back(worker.info.hello.name(), state);
  Tell(v1::Event::changed, worker.info.hello.name(), "is " + v1::Worker::State_Name(state),
       context);
  if (worker.job != nullptr) worker.job->Dismiss(worker.info.connection, force, context);
}

void Cluster::Uncordon(const std::string& name, EventContext& context) {
  cordoned_.erase(name);
  context.effects.cordons.emplace_back(name, v1::Worker::idle);
}

bool Cluster::WasSuspended(Seconds now) const {
  return (last_tick_ > 0 && now - last_tick_ > kLongestTick) ||
         (woke_at_ && now - *woke_at_ < kLongestTick);
}

void Cluster::OnDisconnect(ConnectionId connection, EventContext& context) {
  if (!workers_.contains(connection)) return;
  Drop(connection, "its connection closed", context, WasSuspended(context.now));
  Reschedule(context);
}

void Cluster::OnTick(EventContext& context) {
  const bool was_suspended = context.now - last_tick_ > kLongestTick;
  if (std::exchange(last_tick_, context.now) > 0 && was_suspended) woke_at_ = context.now;
  std::vector<ConnectionId> silent;
  for (auto& [connection, worker] : workers_) {
    if (was_suspended) worker.info.last_seen = context.now;
    if (context.now - worker.info.last_seen > heartbeat_timeout_) silent.push_back(connection);
  }
  for (const ConnectionId connection : silent) {
    const std::string how = "it sent no heartbeat for " + FormatSeconds(heartbeat_timeout_);
    context.effects.closes.push_back(
        {connection, absl::DeadlineExceededError("dropped because " + how)});
    Drop(connection, how, context);
  }
  for (Job* run : unfinished_) {
    newcomers_ |= run->awaits_its_workers();
    if (was_suspended) run->OnWake(context.now);
    newcomers_ |= run->OnTick(context);
  }
  LimitLogs();
  !silent.empty() || newcomers_ ? Reschedule(context) : Reconcile(context);
  if (context.now - last_sweep_ >= 1) ForgetOldJobs(context);
}

void Cluster::Drop(ConnectionId connection, const std::string& how, EventContext& context,
                   bool may_return) {
  const Worker& worker = workers_.at(connection);
  by_name_.erase(worker.info.hello.name());
  if (!worker.leaving) {
    if (lost_.size() == kMaxLostWorkers) lost_.pop_front();
    lost_.push_back(Describe(worker));
    lost_.back().set_state(v1::Worker::lost);
    lost_.back().clear_job_id();
  }

  Tell(worker.leaving ? v1::Event::left : v1::Event::lost, worker.info.hello.name(),
       worker.leaving ? "has left" : "is lost: " + how, context);
  if (worker.job != nullptr)
    may_return ? worker.job->OnDetached(connection, how, context)
               : worker.job->OnLost(connection, how, context);
  workers_.erase(connection);
}

void Cluster::Reschedule(EventContext& context) {
  newcomers_ = false;
  last_schedule_ = context.now;
  const auto wants_more = [](const Job* run) {
    return run->active() && run->size() < run->max_workers();
  };
  if (std::any_of(unfinished_.begin(), unfinished_.end(), wants_more)) {
    std::vector<Offer> offers;
    for (auto& [connection, worker] : workers_) {
      if (IsUsable(worker)) offers.push_back({&worker.info, &worker.job});
    }
    ScheduleJobs(unfinished_, offers, last_served_, context);
  }
  Reconcile(context);
}

void Cluster::Reconcile(EventContext& context) {
  for (Job* run : unfinished_) run->Reconcile(context);
  newcomers_ |=
      std::erase_if(unfinished_, [](const Job* run) { return IsFinal(run->job().state()); }) > 0;
}

// The largest give way first, so that a noisy job costs no other its lines.
void Cluster::LimitLogs() {
  std::vector<JobHistory*> logs;
  for (auto entry = jobs_.rbegin(); entry != jobs_.rend(); ++entry) {
    if (!entry->second.record().archived())
      logs.push_back(&entry->second.record().mutable_history());
  }
  std::ranges::sort(logs, {}, &JobHistory::log_bytes);
  int64_t room = kMaxBytesOfAllLogs;
  int64_t left = std::ssize(logs);
  for (JobHistory* log : logs) {
    log->TrimLog(room / left--);
    room -= log->log_bytes;
  }
}

// The newest job always stays, so that no id is used twice.
void Cluster::ForgetOldJobs(EventContext& context) {
  last_sweep_ = context.now;
  int64_t excess = std::ssize(jobs_) - std::ssize(unfinished_) - retention_.jobs;
  for (auto entry = jobs_.begin(); entry != jobs_.end();) {
    entry->second.record().ArchiveIfOld(context.now);
    const v1::Job& job = entry->second.job();
    const bool goes = IsFinal(job.state()) && entry->first != jobs_.rbegin()->first &&
                      (excess-- > 0 || context.now - job.end_time() > retention_.days * kDay);
    if (goes) context.effects.forgotten_jobs.push_back(entry->first);
    entry = goes ? jobs_.erase(entry) : std::next(entry);
  }
}

}  // namespace ddp::coordinator
