// When a job's members regroup, and how.

#include <algorithm>

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "coordinator/core/job.h"

namespace ddp::coordinator {
namespace {

constexpr int64_t kStoredLogLines = 200;
constexpr int64_t kFinalLogLines = 2000;
constexpr Seconds kHistoryInterval = 60;
// A lost connection is usually the symptom of a death that is about to be reported.
constexpr Seconds kTimeForTheCause = 1;
constexpr Seconds kTimeForPythonToExit = 10;
constexpr int kFewestSetbacks = 5;

}  // namespace

void JobRun::OnTick(EventContext& context) {
  if (!expected_.empty() && context.now > expected_until_) {
    Log(std::nullopt,
        absl::StrCat("worker ", *expected_.begin(),
                     " did not return after the coordinator's restart"),
        context);
    expected_.clear();
  }
  const Seconds patience = job().spec().command().empty() ? kTimeForTheCause : kTimeForPythonToExit;
  if (!stalled_since_ || broken_ || context.now - *stalled_since_ <= patience) return;
  RestartsAll() ? RestartAll(last_symptom_, context) : OnSetback(last_symptom_, context);
}

void JobRun::OnSetback(const std::string& what, EventContext& context) {
  broken_ = true;
  Announce(v1::Event::fault, nullptr, what, context);
  if (++setbacks_ > std::max(kFewestSetbacks, MostRestarts()))
    Fail(first_cause_.empty() ? what : first_cause_, context);
}

std::vector<ConnectionId> JobRun::OnDispute(const v1::Dispute& dispute, EventContext& context) {
  std::vector<ConnectionId> culprits;
  std::string verdict;
  for (const int rank : dispute.culprits()) {
    if (rank < 0 || rank >= std::ssize(ranks_)) continue;
    culprits.push_back(ranks_[rank]);
    Member& member = members_.at(ranks_[rank]);
    member.has_state = false;  // It must not write a checkpoint on its way out.
    absl::StrAppend(&verdict, Who(member), " is outvoted and quarantined; ");
  }
  disputed_ = culprits.empty();
  // Progress between them does not excuse disputes, so one that always recurs ends the job.
  disputes_ = disputed_ ? disputes_ + 1 : 0;
  setbacks_ = std::max(disputes_ - 1, 0);
  if (disputed_) verdict = "it takes a third worker to tell which is wrong; ";
  OnSetback(absl::StrCat(dispute.reason(), ": ", verdict, "going back to the last verified state"),
            context);
  if (!disputed_) ShrinkTo(most_workers() + static_cast<int>(culprits.size()), context);
  return culprits;
}

void JobRun::Reconcile(EventContext& context) {
  if (stored_.outcome() != v1::Job::unknown) {
    if (members_.empty()) SetState(stored_.outcome(), context);
  } else if (stored_.paused()) {
    if (members_.empty()) SetState(v1::Job::paused, context);
  } else if (expected_.empty()) {
    Regroup(context);
  }
  unstored_ |= job().state() == v1::Job::running && context.now - stored_at_ > kHistoryInterval;
  if (!std::exchange(unstored_, false)) return;
  stored_at_ = context.now;
  stored_.mutable_workers()->Assign(expected_.begin(), expected_.end());
  for (const auto& [connection, member] : members_) stored_.add_workers(member.info->hello.name());
  v1::StoredJob& row = context.effects.stores.emplace_back(stored_);
  history_.WriteTo(row, IsFinal(job().state()) ? kFinalLogLines : kStoredLogLines);
}

void JobRun::Regroup(EventContext& context) {
  if (RestartsAll() && ranks_.empty()) RejoinRanks();
  const int ready = size() - loading_;
  const bool running = !ranks_.empty() && !broken_;
  if (size() < least_workers()) {
    SetState(has_begun() ? v1::Job::waiting : v1::Job::queued, context);
  } else if (job().state() != v1::Job::running) {
    SetState(v1::Job::starting, context);
  }
  // Joiners are taken in together, and survivors never wait for them.
  if (running && size() >= least_workers() && (loading_ > 0 || ready == std::ssize(ranks_))) return;
  if (job().generation() == 0 && loading_ > 0) return;
  const auto saves = [](const auto& entry) { return entry.second.saving; };
  const bool awaits_a_judge = disputed_ && loading_ > 0;
  // Its old processes may hold ports and GPUs, and each start costs it dearly.
  const bool awaits_everyone = RestartsAll() && loading_ + leaving_ > 0;
  const bool can_train = ready >= least_workers() && !awaits_a_judge && !awaits_everyone &&
                         (leaving_ == 0 || std::none_of(members_.begin(), members_.end(), saves));
  if (!can_train && ranks_.empty() && !broken_) return;

  std::vector<const WorkerInfo*> workers;
  for (auto& [connection, member] : members_) {
    if (member.leaving) continue;
    member.rank.reset();
    member.done = false;
    if (member.ready) workers.push_back(member.info);
  }
  OrderRanks(workers, writer_name_, writer_host_);
  ranks_.clear();
  broken_ = false;
  stalled_since_.reset();
  mutable_job().clear_members();
  if (!can_train) {
    for (const WorkerInfo* info : workers)
      context.effects.CommandFor(info->connection).mutable_assignment();
    return Changed(context, false);
  }
  if (const absl::Status reachable = CheckReachable(workers); !reachable.ok())
    return Fail(std::string(reachable.message()), context);
  Issue(workers, context);
}

void JobRun::Issue(const std::vector<const WorkerInfo*>& workers, EventContext& context) {
  mutable_job().set_generation(job().generation() + 1);
  writer_name_ = workers[0]->hello.name();
  writer_host_ = workers[0]->hello.host_id();
  const int world_size = static_cast<int>(workers.size());
  int host_first = 0;
  int host_end = 0;
  v1::CommandPlace place;
  place.set_host_rank(-1);
  place.set_first_address(workers[0]->hello.address());
  for (int rank = 0; rank < world_size; ++rank) {
    if (rank == 0 || workers[rank]->hello.host_id() != workers[rank - 1]->hello.host_id())
      place.set_hosts(place.hosts() + 1);
  }
  for (int rank = 0; rank < world_size; ++rank) {
    const v1::Hello& hello = workers[rank]->hello;
    if (rank == host_end) {
      host_first = rank;
      place.set_host_rank(place.host_rank() + 1);
      place.clear_host_gpus();
    }
    for (; host_end < world_size && workers[host_end]->hello.host_id() == hello.host_id();
         ++host_end) {
      const std::string& uuid = workers[host_end]->hello.device().uuid();
      if (!uuid.empty()) place.add_host_gpus(uuid);
    }
    ranks_.push_back(workers[rank]->connection);
    members_.at(ranks_.back()).rank = rank;

    v1::Member& member = *mutable_job().add_members();
    member.set_rank(rank);
    member.set_worker(hello.name());
    member.set_host(hello.host());
    member.set_device(hello.device().description());
    member.set_why_cpu(hello.device().why_cpu());

    v1::Assignment& assignment = *context.effects.CommandFor(ranks_.back()).mutable_assignment();
    assignment.set_generation(job().generation());
    assignment.set_rank(rank);
    assignment.set_world_size(world_size);
    assignment.set_host_first_rank(host_first);
    assignment.set_host_size(host_end - host_first);
    assignment.set_address(hello.address());
    if (!job().spec().command().empty()) *assignment.mutable_place() = place;
  }
  if (RestartsAll()) SetState(v1::Job::running, context);
  Announce(v1::Event::regrouped, nullptr,
           absl::StrCat("generation ", job().generation(), " on ", Count(world_size, "worker")),
           context);
  Changed(context, true);
}

}  // namespace ddp::coordinator
