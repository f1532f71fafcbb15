#include "coordinator/core/rendezvous.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/net/endpoint.h"
#include "coordinator/core/restart_policy.h"

namespace ddp::coordinator {

std::string Member::Describe() const {
  if (died_as) return *died_as;
  return absl::StrCat("worker ", name(), " (", rank ? absl::StrCat("rank ", *rank, " ") : "", "on ",
                      info->hello.host(), ")");
}

bool IsSharded(const v1::Job& job) {
  const v1::TrainingPlan& plan = job.plan();
  if (!job.spec().command().empty()) return !plan.shard().empty();
  return plan.workers() > 1 && !plan.strategy().empty() && plan.strategy() != "ddp";
}

Member* Rendezvous::WithRank(int rank) {
  return rank >= 0 && rank < std::ssize(ranks_) ? &members_.at(ranks_[rank]) : nullptr;
}

bool Rendezvous::AreAllRanksDone() const {
  return !broken_ &&
         std::ranges::all_of(ranks_, [&](ConnectionId rank) { return members_.at(rank).done; });
}

Member& Rendezvous::Enrol(const WorkerInfo& info) {
  ++loading_;
  return members_[info.connection] = {.info = &info};
}

void Rendezvous::MarkReady(Member& member) {
  member.ready = true;
  --loading_;
}

void Rendezvous::MarkLeaving(Member& member) {
  member.leaving = true;
  ++leaving_;
  loading_ -= member.ready ? 0 : 1;
  broken_ |= member.rank.has_value() && !member.hands_over;
}

void Rendezvous::MarkStaying(Member& member) {
  broken_ |= !member.hands_over;  // It has left its generation.
  member.leaving = member.saving = member.hands_over = false;
  --leaving_;
  loading_ += member.ready ? 0 : 1;
}

void Rendezvous::MarkDying(Member& member) {
  member.died_as = member.Describe();
  member.has_state = false;
  MarkLeaving(member);
  member.rank.reset();  // Or its exit would end the next generation too.
}

void Rendezvous::Remove(ConnectionId connection) {
  const Member member = members_.extract(connection).mapped();
  leaving_ -= member.leaving ? 1 : 0;
  loading_ -= member.ready || member.leaving ? 0 : 1;
  broken_ |= member.rank.has_value();
}

// After the coordinator's restart, a generation whose ranks have all come back just goes on.
void Rendezvous::RejoinRanks(const v1::Job& job) {
  std::map<std::string, ConnectionId> running;
  for (const auto& [connection, member] : members_) {
    if (member.has_state && !member.leaving) running[member.name()] = connection;
  }
  const auto is_back = [&](const v1::Member& listed) { return running.contains(listed.worker()); };
  if (job.members().empty() || !std::all_of(job.members().begin(), job.members().end(), is_back))
    return;
  for (const v1::Member& listed : job.members()) {
    ranks_.push_back(running.at(listed.worker()));
    members_.at(ranks_.back()).rank = listed.rank();
  }
  broken_ = false;
}

absl::Status Rendezvous::Regroup(JobRecord& record, bool awaits_loaders, EventContext& context) {
  const v1::Job& job = record.job();
  if (RestartsAll(job) && ranks_.empty()) RejoinRanks(job);
  const int least = job.spec().workers().min();
  const int ready = size() - loading_;
  if (size() < least) {
    record.SetState(job.has_start_time() ? v1::Job::waiting : v1::Job::queued, context);
  } else if (job.state() != v1::Job::running) {
    record.SetState(v1::Job::starting, context);
  }
  // Joiners are taken in together, and survivors never wait for them.
  const bool running = !ranks_.empty() && !broken_;
  const auto hands_over = [](const auto& entry) { return entry.second.hands_over; };
  if (running && leaving_ > 0 && std::ranges::any_of(members_, hands_over)) return absl::OkStatus();
  if (running && size() >= least && (loading_ > 0 || ready == std::ssize(ranks_)))
    return absl::OkStatus();
  if (job.generation() == 0 && loading_ > 0) return absl::OkStatus();
  const auto saves = [](const auto& entry) { return entry.second.saving; };
  // Its old processes may hold ports and GPUs, and each start costs it dearly.
  // A checkpoint in shards may need all of them, and so may the model.
  const bool awaits_everyone = (RestartsAll(job) && loading_ + leaving_ > 0) ||
                               (!job.plan().shard().empty() && loading_ > 0);
  const bool can_train = ready >= least && !(awaits_loaders && loading_ > 0) && !awaits_everyone &&
                         (leaving_ == 0 || std::ranges::none_of(members_, saves));
  if (!can_train && ranks_.empty() && !broken_) return absl::OkStatus();

  std::vector<const WorkerInfo*> workers;
  for (auto& [connection, member] : members_) {
    if (member.leaving) continue;
    member.rank.reset();
    member.done = false;
    if (member.ready) workers.push_back(member.info);
  }
  const auto first_host = std::ranges::find_first_of(
      hosts_, workers, {}, {},
      [](const WorkerInfo* info) -> const std::string& { return info->hello.host_id(); });
  const v1::KeptCheckpoint& kept = record.stored().checkpoint();
  const auto keeper = std::ranges::find_if(workers, [&](const WorkerInfo* info) {
    return kept.required() && info->hello.host() == kept.host();
  });
  OrderRanks(workers, writer_name_,
             keeper != workers.end()      ? (*keeper)->hello.host_id()
             : first_host == hosts_.end() ? ""
                                          : *first_host);
  ranks_.clear();
  broken_ = false;
  stall_.reset();
  record.mutable_job().clear_members();
  if (can_train) {
    DDP_RETURN_IF_ERROR(CheckReachable(workers));
    Issue(workers, record, context);
  } else {
    for (const WorkerInfo* info : workers)
      context.effects.CommandFor(info->connection).mutable_assignment();
    record.Changed(context, false);
  }
  return absl::OkStatus();
}

void Rendezvous::Issue(const std::vector<const WorkerInfo*>& workers, JobRecord& record,
                       EventContext& context) {
  v1::Job& job = record.mutable_job();
  job.set_generation(job.generation() + 1);
  writer_name_ = workers[0]->hello.name();
  hosts_.clear();
  const int world_size = static_cast<int>(workers.size());
  int host_first = 0;
  int host_end = 0;
  v1::CommandPlace place;
  place.set_host_rank(-1);
  place.set_first_address(workers[0]->hello.address());
  for (int rank = 0; rank < world_size; ++rank) {
    if (rank == 0 || workers[rank]->hello.host_id() != workers[rank - 1]->hello.host_id())
      hosts_.push_back(workers[rank]->hello.host_id());
  }
  place.set_hosts(static_cast<int>(hosts_.size()));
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

    v1::Member& member = *job.add_members();
    member.set_rank(rank);
    member.set_worker(hello.name());
    member.set_host(hello.host());
    member.set_device(hello.device().description());
    member.set_why_cpu(hello.device().why_cpu());

    v1::Assignment& assignment = *context.effects.CommandFor(ranks_.back()).mutable_assignment();
    assignment.set_generation(job.generation());
    assignment.set_rank(rank);
    assignment.set_world_size(world_size);
    assignment.set_host_first_rank(host_first);
    assignment.set_host_size(host_end - host_first);
    assignment.set_address(hello.address());
    if (rank == 0 && record.stored().has_checkpoint() && hello.protocol() >= kProtocolWithStacks)
      *assignment.mutable_checkpoint() = record.stored().checkpoint();
    assignment.set_heartbeat_timeout_seconds(heartbeat_timeout_);
    if (!job.spec().command().empty()) *assignment.mutable_place() = place;
  }
  if (RestartsAll(job)) record.SetState(v1::Job::running, context);
  record.Announce(
      v1::Event::regrouped, "",
      absl::StrCat("generation ", job.generation(), " on ", Count(world_size, "worker")), context);
  record.Changed(context, true);
}

}  // namespace ddp::coordinator
