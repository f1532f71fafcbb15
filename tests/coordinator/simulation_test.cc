// Drives the real state machine with pretended workers, on a network that delays, repeats and
// loses messages, through crashes of everything. DDP_SIMULATION_SEED replays one seed.

#include <cstdlib>
#include <random>

#include "common/base/digest.h"
#include "common/job/job_check.h"
#include "coordinator/core/cluster.h"
#include "tests/support/helpers.h"
#include "tests/support/messages.h"

namespace ddp::coordinator {
namespace {

constexpr Seconds kTimeout = 10;
constexpr Seconds kEndOfFaults = 30;
constexpr int kJobs = 12;
constexpr int64_t kSteps = 8;

class Simulation {
 public:
  Simulation(uint64_t seed, int workers) : random_(seed), workers_(workers) {}

  // Returns a digest of all that the coordinator said.
  std::string Run() {
    for (int index = 0; index < std::ssize(workers_); ++index)
      After(Below(5), [=, this] { Dial(index); });
    for (int job = 0; job < 2 * kJobs; ++job)
      After(Below(kEndOfFaults), [=, this] { Submit(job % kJobs); });
    for (int fault = 0; fault < 80; ++fault) After(Below(kEndOfFaults), [this] { Fault(); });
    Every(0.25, [this] { Apply([&](EventContext& context) { cluster_->OnTick(context); }); });
    Every(1, [this] { Work(); });
    while (now_ < 1000 && !::testing::Test::HasFailure() &&
           (now_ <= kEndOfFaults || std::ssize(final_) < kJobs)) {
      auto next = agenda_.extract(agenda_.begin());
      now_ = next.key();
      next.mapped()();
    }
    EXPECT_EQ(cluster_->Status().jobs_size(), kJobs);
    for (const v1::Job& job : Jobs())
      EXPECT_EQ(job.state(), v1::Job::succeeded) << job.id() << job.error() << job.waiting_for();
    return trace_.Hex();
  }

 private:
  struct Worker {
    ConnectionId connection = 0;  // 0 while it has none.
    uint64_t incarnation = 0;
    Seconds frozen_until = 0;
    v1::Incumbent trainer;
    v1::Assignment assignment;
    int64_t steps = 0;
  };
  struct Link {
    int worker = 0;
    bool open = true;
    Seconds last_up = 0;
    Seconds last_down = 0;
    std::string run;  // As the coordinator's own words imply.
  };

  double Below(double limit) { return limit * static_cast<double>(random_() >> 11) * 0x1p-53; }
  int Pick(size_t count) { return static_cast<int>(random_() % count); }
  void After(Seconds delay, std::function<void()> action) {
    agenda_.emplace(now_ + delay, std::move(action));
  }
  void Every(Seconds period, const std::function<void()>& action) {
    After(period, [=, this] { action(), Every(period, action); });
  }
  google::protobuf::RepeatedPtrField<v1::Job> Jobs() const { return cluster_->Status().jobs(); }

  // A stream keeps its order, however late it is.
  void Carry(ConnectionId id, Seconds Link::*direction, const std::function<void()>& arrive) {
    Link& link = links_[id];
    const Seconds delay =
        Pick(2000) == 0 && now_ < kEndOfFaults ? Below(2 * kTimeout) : Below(0.02);
    link.*direction = std::max({link.*direction, now_ + delay, workers_[link.worker].frozen_until});
    agenda_.emplace(link.*direction, [=, this] {
      if (links_[id].open) arrive();
    });
  }

  void Tell(int index, const v1::WorkerMessage& message) {
    const ConnectionId id = workers_[index].connection;
    for (int copies = Pick(20) == 0 ? 2 : 1; id != 0 && copies > 0; --copies) {
      Carry(id, &Link::last_up, [=, this] {
        const bool frees =
            message.report().event().has_exit() && message.report().ticket() == tickets_[id];
        if (frees) links_[id].run.clear();
        if (message.has_hello())
          tickets_[id] =
              tickets_.contains(id) ? tickets_[id] : message.hello().incumbent().ticket();
        Apply([&](EventContext& context) { cluster_->OnMessage(id, message, context); });
      });
    }
  }

  void Report(int index, v1::TrainerEvent event) {
    Worker& worker = workers_[index];
    event.set_generation(worker.assignment.generation());
    if (event.has_ready()) worker.trainer.set_ready(event.ready());
    if (event.has_exit()) {
      *worker.trainer.mutable_exit() = event.exit();
      worker.assignment.Clear();
    }
    Tell(index, ReportOf(worker.trainer.ticket(), event));
  }

  void Dial(int index) {
    Worker& worker = workers_[index];
    if (worker.connection != 0) return;
    links_[worker.connection = ++last_connection_].worker = index;
    v1::WorkerMessage message = HelloOf(absl::StrCat("w", index), absl::StrCat("h", index / 8));
    message.mutable_hello()->set_incarnation(worker.incarnation);
    *message.mutable_hello()->mutable_incumbent() = worker.trainer;
    Tell(index, message);
  }

  // Whatever is under way is lost.
  void Cut(ConnectionId id, bool coordinator_notices) {
    Link& link = links_[id];
    if (id == 0 || !std::exchange(link.open, false)) return;
    workers_[link.worker].connection = 0;
    After(Below(2), [this, index = link.worker] { Dial(index); });
    if (coordinator_notices)
      Apply([&](EventContext& context) { cluster_->OnDisconnect(id, context); });
  }

  void Receive(int index, const v1::CoordinatorMessage& message) {
    Worker& worker = workers_[index];
    const v1::TrainerCommand& command = message.command();
    if (command.has_prepare() || (message.has_welcome() && !message.welcome().keep_trainer())) {
      worker = {worker.connection, worker.incarnation};
    }
    if (command.has_prepare()) {
      worker.trainer.set_run_id(command.prepare().run_id());
      worker.trainer.set_ticket(command.prepare().ticket());
    }
    if (worker.trainer.has_exit()) return;
    if (command.has_stop()) Report(index, ExitOf(v1::TrainerExit::stopped));
    if (!command.has_assignment()) return;
    worker.assignment = command.assignment();
    worker.trainer.set_has_state(true);
    v1::TrainerEvent event;
    event.mutable_plan();
    if (worker.assignment.world_size() > 0 && worker.assignment.rank() == 0) Report(index, event);
  }

  void Work() {
    for (int index = 0; index < std::ssize(workers_); ++index) {
      Worker& worker = workers_[index];
      if (now_ < worker.frozen_until) continue;
      v1::TrainerEvent event;
      if (!worker.trainer.run_id().empty() && worker.trainer.ready().empty() &&
          !worker.trainer.has_exit()) {
        event.set_ready("files");
      } else if (worker.assignment.world_size() > 0 && worker.assignment.rank() == 0) {
        event.mutable_progress()->set_step(++worker.steps);
        if (worker.steps >= kSteps) event = ExitOf(v1::TrainerExit::finished);
      }
      Report(index, event);
    }
  }

  void Submit(int number) {
    const int least = 1 + Pick(workers_.size() / (number % 4 == 0 ? 1 : 8));
    v1::SubmitJobRequest request = RequestOf(least, least + Pick(2) * Pick(workers_.size()));
    request.set_request_id(absl::StrCat(number));
    request.mutable_spec()->set_priority(Pick(3));
    request.mutable_spec()->set_max_restarts(100);
    Apply([&](EventContext& context) {
      const std::string id = cluster_->Submit(request, context).value().id();
      EXPECT_EQ(ids_.emplace(number, id).first->second, id) << "a submit was lost or doubled";
    });
  }

  void Fault() {
    const int index = Pick(workers_.size());
    Worker& worker = workers_[index];
    const std::string id = absl::StrCat(1 + Pick(kJobs));
    const auto for_a_while = [this](const std::function<void(bool, EventContext&)>& set) {
      Apply([&](EventContext& context) { set(true, context); });
      After(Below(5), [=, this] { Apply([&](EventContext& context) { set(false, context); }); });
    };
    const int kind = Pick(30);
    if (kind == 0) {
      for (const Worker& each : workers_) Cut(each.connection, false);
      StoredCluster stored;
      for (const auto& [key, row] : disk_) stored.jobs.push_back(row);
      cluster_.emplace(kTimeout, stored, now_);
    } else if (kind < 8) {
      Cut(worker.connection, Pick(2) == 0);
    } else if (kind < 14) {
      Cut(worker.connection, Pick(2) == 0);
      worker = {.incarnation = random_()};
    } else if (kind < 18) {
      worker.frozen_until = now_ + Below(2 * kTimeout);
    } else if (kind < 24 && !worker.trainer.run_id().empty() && !worker.trainer.has_exit()) {
      Report(index, ExitOf(v1::TrainerExit::crashed));
    } else if (kind < 27) {
      for_a_while([=, this](bool on, EventContext& context) {
        cluster_->SetPaused(id, on, context).IgnoreError();
      });
    } else {
      const int size = 1 + Pick(workers_.size());
      Apply([&](EventContext& context) {
        cluster_->Scale(id, RequestOf(size, size).spec().workers(), context).IgnoreError();
      });
    }
  }

  void Apply(const std::function<void(EventContext&)>& event) {
    EventContext context = {now_};
    event(context);
    for (const v1::StoredJob& row : context.effects.stores) {
      disk_[std::stoll(row.job().id())] = row;
      const auto earlier = final_.find(row.job().id());
      if (earlier != final_.end())
        ADD_FAILURE() << "job " << earlier->first << " changed after its end";
      if (IsFinal(row.job().state())) final_.emplace(row.job().id(), row.job().state());
    }
    CheckCommands(context.effects);
    for (const auto& [id, message] : context.effects.sends) {
      trace_.Add(absl::StrCat(id, message.SerializeAsString()));
      Carry(id, &Link::last_down,
            [this, index = links_[id].worker, message = message] { Receive(index, message); });
    }
    for (const auto& close : context.effects.closes) Cut(close.connection, false);
  }

  void CheckCommands(const Effects& effects) {
    std::map<std::pair<std::string, int64_t>, std::vector<std::pair<int, v1::Assignment>>>
        generations;
    for (const auto& [id, message] : effects.sends) {
      Link& link = links_[id];
      const v1::TrainerCommand& command = message.command();
      if (message.welcome().keep_trainer()) link.run = workers_[link.worker].trainer.run_id();
      if (command.has_prepare()) {
        EXPECT_EQ(std::exchange(link.run, command.prepare().run_id()), "")
            << "a worker got two jobs";
        tickets_[id] = command.prepare().ticket();
      }
      if (command.assignment().world_size() > 0 && !link.run.empty()) {
        generations[{link.run, command.assignment().generation()}].emplace_back(
            link.worker / 8, command.assignment());
      } else if (command.assignment().world_size() > 0) {
        EXPECT_FALSE(link.open) << "a worker without a trainer got a rank";
      }
    }
    for (const auto& [key, ranks] : generations) {
      const v1::Job& stored = disk_.at(std::stoll(key.first)).job();
      EXPECT_LT(std::exchange(generations_[key.first], key.second), key.second)
          << "a generation was issued twice";
      EXPECT_GE(stored.generation(), key.second) << "a generation was sent before it was stored";
      const int size = ranks[0].second.world_size();
      EXPECT_TRUE(stored.spec().workers().min() <= size && size <= stored.spec().workers().max());
      std::map<int, std::pair<int, int>> hosts;
      std::set<int> seen;
      for (const auto& [host, info] : ranks) {
        const std::pair block(info.host_first_rank(), info.host_first_rank() + info.host_size());
        EXPECT_EQ(hosts.emplace(host, block).first->second, block) << "a host's ranks are apart";
        EXPECT_TRUE(block.first <= info.rank() && info.rank() < block.second &&
                    info.rank() < size && seen.insert(info.rank()).second);
      }
    }
  }

  std::mt19937_64 random_;
  Seconds now_ = 0;
  std::multimap<Seconds, std::function<void()>> agenda_;
  std::optional<Cluster> cluster_{std::in_place, kTimeout, StoredCluster(), 0};
  std::map<int64_t, v1::StoredJob> disk_;
  std::vector<Worker> workers_;
  std::map<ConnectionId, Link> links_;
  std::map<ConnectionId, int64_t> tickets_;
  ConnectionId last_connection_ = 0;
  std::map<int, std::string> ids_;
  std::map<std::string, int64_t> generations_;
  std::map<std::string, v1::Job::State> final_;
  Digest trace_;
};

void Simulate(int workers, uint64_t seeds) {
  const char* chosen = std::getenv("DDP_SIMULATION_SEED");
  const uint64_t first = chosen == nullptr ? 0 : std::stoull(chosen);
  for (uint64_t seed = first;
       seed < (chosen == nullptr ? seeds : first + 1) && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("DDP_SIMULATION_SEED=", seed));
    Simulation(seed, workers).Run();
  }
}

TEST(Simulation, OfAThousandWorkersKeepsTheInvariants) { Simulate(1000, 2); }

TEST(Simulation, OfAFewWorkersKeepsTheInvariants) { Simulate(10, 200); }

TEST(Simulation, ReplaysASeed) {
  EXPECT_EQ(Simulation(5, 40).Run(), Simulation(5, 40).Run());
  EXPECT_NE(Simulation(5, 40).Run(), Simulation(6, 40).Run());
}

}  // namespace
}  // namespace ddp::coordinator
