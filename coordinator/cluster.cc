#include "coordinator/cluster.h"

#include <algorithm>
#include <set>

#include <absl/strings/numbers.h>

#include "common/job_check.h"
#include "common/text.h"

namespace ddp {
namespace {

constexpr size_t kMostQueuedJobs = 1000;
constexpr size_t kMostKeptJobs = 2000;
constexpr size_t kMostLostWorkers = 100;
constexpr size_t kLargestHello = 4096;

// Ticks further apart than this mean that the coordinator itself was suspended.
constexpr Seconds kLongestTick = 1;

}  // namespace

void Cluster::OnMessage(ConnectionId connection, const v1::WorkerMessage& message, Turn& turn) {
  const auto found = workers_.find(connection);
  if (found == workers_.end()) {
    const absl::Status admitted = Admit(connection, message.hello(), turn);
    if (!admitted.ok()) turn.effects.closes.push_back({connection, admitted});
    return;
  }
  found->second.last_seen = turn.now;
  if (message.has_gpu_health()) found->second.gpu_health = message.gpu_health();
  if (message.has_report()) OnReport(found->second, message.report(), turn);
}

absl::Status Cluster::Admit(ConnectionId connection, const v1::Hello& hello, Turn& turn) {
  if (hello.name().empty() || hello.host_id().empty() || hello.device().kind().empty() ||
      hello.ByteSizeLong() > kLargestHello) {
    return BadInput("a worker must first send a Hello with its name, host and device, in at most ",
                    kLargestHello, " bytes");
  }
  if (const auto namesake = by_name_.find(hello.name()); namesake != by_name_.end()) {
    const ConnectionId old = namesake->second;
    if (workers_.at(old).seat.hello.incarnation() != hello.incarnation()) {
      return absl::AlreadyExistsError(absl::StrCat(
          "another worker is called ", Quoted(hello.name()), ". Choose another --name"));
    }
    turn.effects.closes.push_back({old, absl::AbortedError("the worker connected again")});
    Drop(old, "its connection broke", turn);
  }
  for (const auto& [id, other] : workers_) {
    // Containers on one host do not see each other's locks.
    if (hello.device().uuid().empty()) break;
    if (other.seat.hello.device().uuid() != hello.device().uuid()) continue;
    return absl::AlreadyExistsError(absl::StrCat("worker ", other.seat.hello.name(),
                                                 " already owns ", hello.device().uuid(),
                                                 ". Run one worker a GPU"));
  }
  workers_[connection] = {.seat = {connection, hello}, .last_seen = turn.now};
  by_name_[hello.name()] = connection;
  std::erase_if(lost_, [&](const v1::Worker& lost) { return lost.name() == hello.name(); });
  v1::CoordinatorMessage welcome;
  welcome.mutable_welcome()->set_heartbeat_timeout_seconds(heartbeat_timeout_);
  turn.effects.sends.push_back({connection, welcome});
  turn.effects.notes.push_back(absl::StrCat("worker ", hello.name(), " joined from ",
                                            hello.address(), " with ",
                                            hello.device().description()));
  StartJobs(turn);
  return absl::OkStatus();
}

void Cluster::OnReport(Worker& worker, const v1::Report& report, Turn& turn) {
  JobRun* run = worker.job;
  if (run == nullptr || report.job_id() != run->job().id() ||
      report.generation() != run->generation())
    return;
  run->OnEvent(worker.rank, report.event(), turn);
  if (!report.event().has_exit()) return;
  worker.job = nullptr;
  // An elastic job should get all of the ending job's workers, not just the first to leave it.
  if (IsFinal(run->job().state())) StartJobs(turn);
}

void Cluster::OnDisconnect(ConnectionId connection, Turn& turn) {
  if (!workers_.contains(connection)) return;
  Drop(connection, "its connection closed", turn);
  StartJobs(turn);
}

void Cluster::OnTick(Turn& turn) {
  const bool was_suspended = turn.now - std::exchange(last_tick_, turn.now) > kLongestTick;
  std::vector<ConnectionId> silent;
  for (auto& [connection, worker] : workers_) {
    if (was_suspended) worker.last_seen = turn.now;
    if (turn.now - worker.last_seen > heartbeat_timeout_) silent.push_back(connection);
  }
  for (const ConnectionId connection : silent) {
    const std::string how = "it sent no heartbeat for " + FormatSeconds(heartbeat_timeout_);
    turn.effects.closes.push_back(
        {connection, absl::DeadlineExceededError("dropped because " + how)});
    Drop(connection, how, turn);
  }
  if (!silent.empty()) StartJobs(turn);
}

void Cluster::Drop(ConnectionId connection, const std::string& how, Turn& turn) {
  const Worker worker = std::move(workers_.extract(connection).mapped());
  by_name_.erase(worker.seat.hello.name());
  if (lost_.size() == kMostLostWorkers) lost_.pop_front();
  lost_.push_back(Describe(worker));
  lost_.back().set_state(v1::Worker::lost);
  lost_.back().clear_job_id();
  turn.effects.notes.push_back(
      absl::StrCat("worker ", worker.seat.hello.name(), " is lost: ", how));
  if (worker.job != nullptr) worker.job->OnLost(worker.rank, how, turn);
}

absl::StatusOr<v1::Job> Cluster::Submit(v1::JobSpec spec, Turn& turn) {
  spec.DiscardUnknownFields();
  if (const std::optional<JobProblem> problem = CheckJob(spec)) return BadInput(problem->message);
  const auto has_gpu = [](const auto& entry) {
    return entry.second.seat.hello.device().kind() == "cuda";
  };
  if (spec.device() == "cuda" && std::none_of(workers_.begin(), workers_.end(), has_gpu)) {
    return absl::FailedPreconditionError(
        "device is cuda, but no worker has a GPU. Start a worker on one, or set device to auto or "
        "cpu.");
  }
  if (queue_.size() >= kMostQueuedJobs) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the queue is full at ", WithCommas(kMostQueuedJobs), " jobs. Cancel some, or wait."));
  }
  ForgetOldJobs();
  const int64_t number = ++last_job_number_;
  JobRun& run = jobs_.try_emplace(number, absl::StrCat(number), spec, turn).first->second;
  queue_.push_back(&run);
  StartJobs(turn);
  return run.job();
}

absl::StatusOr<v1::Job> Cluster::Cancel(const std::string& id, Turn& turn) {
  DDP_ASSIGN_OR_RETURN(const JobRun* found, Find(id));
  auto* run = const_cast<JobRun*>(found);
  const v1::Job::State state = run->job().state();
  if (IsFinal(state) && state != v1::Job::cancelled) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", id, " has already ", v1::Job::State_Name(state), "."));
  }
  run->Cancel(turn);
  std::erase(queue_, run);
  StartJobs(turn);
  return run->job();
}

// First come, first served. A job that this cluster is too small for holds up nobody.
void Cluster::StartJobs(Turn& turn) {
  if (queue_.empty()) return;
  std::vector<const Seat*> all;
  std::vector<const Seat*> idle;
  for (const auto& [connection, worker] : workers_) {
    all.push_back(&worker.seat);
    if (worker.job == nullptr) idle.push_back(&worker.seat);
  }
  for (JobRun* run : queue_) {
    const v1::JobSpec& spec = run->job().spec();
    const int needed = spec.workers().min();
    const std::vector<const Seat*> possible = Place(spec, all);
    if (std::ssize(possible) < needed) {
      const bool differ = std::ssize(all) >= needed;
      run->SetWaitingFor(absl::StrCat(Count(needed, "worker"),
                                      differ ? " with one fingerprint and the right device" : "",
                                      "; the cluster has ", possible.size()),
                         turn);
      continue;
    }
    const std::vector<const Seat*> seats = Place(spec, idle);
    if (std::ssize(seats) < needed) {
      run->SetWaitingFor(absl::StrCat(Count(needed, "free worker"), "; ", seats.size(), " of ",
                                      all.size(), " can be had now"),
                         turn);
    } else if (const absl::Status reachable = CheckReachable(seats); !reachable.ok()) {
      run->Fail(std::string(reachable.message()), turn);
      continue;
    } else {
      run->Start(seats, turn);
      for (int rank = 0; rank < std::ssize(seats); ++rank) {
        Worker& worker = workers_.at(seats[rank]->connection);
        worker.job = run;
        worker.rank = rank;
      }
    }
    // A job that waits keeps the workers that it has gathered from the jobs behind it.
    const std::set<const Seat*> taken(seats.begin(), seats.end());
    std::erase_if(idle, [&](const Seat* seat) { return taken.contains(seat); });
  }
  std::erase_if(queue_, [](const JobRun* run) { return run->job().state() != v1::Job::queued; });
}

void Cluster::ForgetOldJobs() {
  for (auto entry = jobs_.begin(); entry != jobs_.end() && jobs_.size() >= kMostKeptJobs;) {
    entry = IsFinal(entry->second.job().state()) ? jobs_.erase(entry) : std::next(entry);
  }
}

absl::StatusOr<const JobRun*> Cluster::Find(const std::string& id) const {
  int64_t number = 0;
  const auto found = absl::SimpleAtoi(id, &number) ? jobs_.find(number) : jobs_.end();
  if (found != jobs_.end()) return &found->second;
  return absl::NotFoundError(
      absl::StrCat("there is no job ", Quoted(id), ". `ddpctl jobs` lists the ids."));
}

v1::Worker Cluster::Describe(const Worker& worker) {
  const v1::Hello& hello = worker.seat.hello;
  v1::Worker described;
  described.set_name(hello.name());
  described.set_state(worker.job == nullptr ? v1::Worker::idle : v1::Worker::busy);
  described.set_host(hello.host());
  described.set_address(hello.address());
  described.set_pid(hello.pid());
  *described.mutable_device() = hello.device();
  if (worker.job != nullptr) described.set_job_id(worker.job->job().id());
  described.set_last_seen_time(worker.last_seen);
  if (worker.gpu_health) *described.mutable_gpu_health() = *worker.gpu_health;
  return described;
}

v1::ClusterStatus Cluster::Status() const {
  v1::ClusterStatus status;
  status.set_version(DDP_VERSION);
  for (const auto& [name, connection] : by_name_)
    *status.add_workers() = Describe(workers_.at(connection));
  for (const v1::Worker& worker : lost_) *status.add_workers() = worker;
  for (const auto& [number, run] : jobs_) *status.add_jobs() = run.job();
  return status;
}

}  // namespace ddp
