#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <random>
#include <semaphore>
#include <set>
#include <thread>

#include "tests/support/helpers.h"
#include "worker/runtime/elastic/supervisor_link.h"

namespace ddp::runtime {

// A coordinator, its workers and their network, in one process. Each trainer has a thread, but only
// one runs at a time, and a seed decides which. So a run can be repeated, message for message.
class SimulatedCluster {
 public:
  enum class Fault {
    kDeath,   // Another process takes its place, some time later.
    kCutOff,  // The others go on without it, until it returns with the state that it had.
    kGlitch,  // The generation ends, and all go on to the next.
  };

  class Trainer;
  using Body = std::function<absl::Status(Trainer&)>;

  class Trainer : public SupervisorLink {
   public:
    Trainer(SimulatedCluster& cluster, const Body& body)
        : cluster_(cluster), thread_([this, &body] {
            turn_.acquire();
            cluster_.OnEnd(*this, body(*this));
            cluster_.turn_.release();
          }) {}

    Order NextOrder() override {
      Await([this] { return waiting_order_.has_value(); });
      current_ = {};
      return {std::exchange(waiting_order_, std::nullopt).value_or(v1::TrainerCommand()),
              current_.get_token()};
    }
    absl::StatusOr<std::unique_ptr<ProcessGroup>> Connect(const Order& order) override {
      return std::make_unique<Group>(*this, order);
    }
    void Report(const v1::TrainerEvent& /*event*/) override {}

    bool anyone_was_cut_off() const { return cluster_.has_cut_off_; }

   private:
    friend class SimulatedCluster;

    void Await(std::function<bool()> condition) {
      can_run_ = std::move(condition);
      cluster_.turn_.release();
      turn_.acquire();
    }

    SimulatedCluster& cluster_;
    std::function<bool()> can_run_ = [] { return true; };
    std::optional<v1::TrainerCommand> order_under_way_;
    std::optional<v1::TrainerCommand> waiting_order_;
    std::stop_source current_;
    bool ended_ = false;
    bool away_ = false;
    std::binary_semaphore turn_{0};
    std::jthread thread_;
  };

  // `faults` are by the number of a message, counted over all ranks' sends and receives. Each
  // strikes the rank that is at that message.
  SimulatedCluster(uint32_t seed, std::map<int, Fault> faults, Body body)
      : random_(seed), faults_(std::move(faults)), body_(std::move(body)) {}

  // Until a trainer's body has returned OK. Returns the number of messages.
  int Run(int trainers) {
    for (int i = 0; i < trainers; ++i) trainers_.emplace_back(*this, body_);
    Regroup();
    for (; Advance(); ++now_) {
    }
    if (!std::ranges::all_of(trainers_, &Trainer::ended_)) {
      ADD_FAILURE() << "the trainers wait for each other";
      std::abort();  // Their threads cannot be joined.
    }
    EXPECT_TRUE(finished_);
    return messages_;
  }

 private:
  using Wire = std::tuple<int64_t, int, int>;  // A generation, a sender and a receiver.

  class Group : public ProcessGroup {
   public:
    Group(Trainer& trainer, const SupervisorLink::Order& order)
        : ProcessGroup({.rank = order.command.assignment().rank(),
                        .size = order.command.assignment().world_size(),
                        .over = order.over}),
          trainer_(trainer),
          cluster_(trainer.cluster_),
          generation_(order.command.assignment().generation()) {}
    // TCP tells a peer of this, and shared memory does not.
    ~Group() override {
      if (cluster_.random_() % 2 == 0) cluster_.hung_up_.insert({generation_, rank()});
    }

    absl::Status Exchange(std::span<const PeerBuffer> sends,
                          std::span<const PeerBuffer> receives) override {
      for (const auto& [peer, data] : sends) {
        trainer_.Await([] { return true; });
        DDP_RETURN_IF_ERROR(cluster_.CountMessage(trainer_));
        std::ranges::copy(data, std::back_inserter(cluster_.wires_[{generation_, rank(), peer}]));
      }
      for (const PeerBuffer& receive : receives) {
        std::deque<std::byte>& wire = cluster_.wires_[{generation_, receive.peer, rank()}];
        trainer_.Await([&] {
          return wire.size() >= receive.data.size() || over().stop_requested() ||
                 cluster_.hung_up_.contains({generation_, receive.peer});
        });
        if (wire.size() < receive.data.size()) return GenerationOver();
        DDP_RETURN_IF_ERROR(cluster_.CountMessage(trainer_));
        for (std::byte& each : receive.data) each = wire.front(), wire.pop_front();
      }
      return absl::OkStatus();
    }
    std::string Describe() const override { return "simulated"; }

   private:
    Trainer& trainer_;
    SimulatedCluster& cluster_;
    int64_t generation_;
  };

  static absl::Status Killed() { return absl::InternalError("killed"); }

  absl::Status CountMessage(Trainer& trainer) {
    const auto fault = faults_.find(messages_++);
    if (fault == faults_.end()) return absl::OkStatus();
    if (fault->second == Fault::kDeath) return Killed();
    has_cut_off_ |= trainer.away_ = fault->second == Fault::kCutOff;
    Later(20, [this] { Regroup(); });
    if (trainer.away_) Later(120, [this, &trainer] { trainer.away_ = false, Regroup(); });
    return PeerLost("it was cut off");
  }

  void OnEnd(Trainer& trainer, const absl::Status& status) {
    trainer.ended_ = true;
    if (absl::IsCancelled(status)) return;
    finished_ |= status.ok();
    if (!status.ok() && status != Killed() && !absl::IsAborted(status)) {
      ADD_FAILURE() << status;
      finished_ = true;
    }
    Later(20, [this] { Regroup(); });
    Later(120, [this] {
      if (!finished_) trainers_.emplace_back(*this, body_), Regroup();
    });
  }

  void Later(int max_turns, std::function<void()> action) {
    timers_.emplace(now_ + random_() % max_turns, std::move(action));
  }

  void Regroup() {
    std::vector<Trainer*> present;
    for (Trainer& trainer : trainers_) {
      if (!trainer.ended_ && (finished_ || !trainer.away_)) present.push_back(&trainer);
    }
    std::ranges::shuffle(present, random_);
    ++generation_;
    for (int rank = 0; rank < std::ssize(present); ++rank) {
      v1::TrainerCommand& order = present[rank]->order_under_way_.emplace();
      order.mutable_assignment()->set_generation(generation_);
      order.mutable_assignment()->set_rank(rank);
      order.mutable_assignment()->set_world_size(static_cast<int>(present.size()));
      if (finished_) order.mutable_stop();
    }
  }

  // One thing happens: a trainer runs to its next message, an order arrives, or a timer fires.
  bool Advance() {
    std::vector<std::pair<Trainer*, bool>> choices;
    for (Trainer& trainer : trainers_) {
      if (!trainer.ended_ && trainer.can_run_()) choices.emplace_back(&trainer, true);
      if (!trainer.ended_ && trainer.order_under_way_) choices.emplace_back(&trainer, false);
    }
    if (!timers_.empty() && (choices.empty() || timers_.begin()->first <= now_))
      return timers_.extract(timers_.begin()).mapped()(), true;
    if (choices.empty()) return false;
    const auto [trainer, runs] = choices[random_() % choices.size()];
    if (runs) {
      trainer->turn_.release();
      turn_.acquire();
    } else {
      trainer->waiting_order_ = std::exchange(trainer->order_under_way_, std::nullopt);
      trainer->current_.request_stop();
    }
    return true;
  }

  std::mt19937 random_;
  const std::map<int, Fault> faults_;
  const Body body_;
  std::binary_semaphore turn_{0};
  uint64_t now_ = 0;
  int messages_ = 0;
  int64_t generation_ = 0;
  bool finished_ = false;
  bool has_cut_off_ = false;
  std::multimap<uint64_t, std::function<void()>> timers_;
  std::map<Wire, std::deque<std::byte>> wires_;
  std::set<std::pair<int64_t, int>> hung_up_;
  std::list<Trainer> trainers_;
};

}  // namespace ddp::runtime
