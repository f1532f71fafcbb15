// The recovery protocol, with a fault at every message. DDP_SIMULATION_SEED gives other schedules.

#include <cstring>

#include "common/base/sampler.h"
#include "tests/support/simulated_cluster.h"
#include "worker/runtime/elastic/lockstep.h"

namespace ddp::runtime {
namespace {

using Fault = SimulatedCluster::Fault;
using SimulatedTrainer = SimulatedCluster::Trainer;

constexpr int kSimulatedRanks = 3;
constexpr int kSimulatedSteps = 4;
constexpr int64_t kWords = 5;
constexpr int64_t kWordBytes = sizeof(uint64_t);

// The model. Each update changes every word by a sum over all of them, so a word that is stale or
// missing anywhere shows everywhere.
using Words = std::array<uint64_t, kWords>;

int64_t GradientOf(const Words& words, Range share) {
  int64_t sum = 0;
  for (int64_t i = share.first; i < share.end; ++i)
    sum += static_cast<int64_t>(words[i] % 1'000'003);
  return sum;
}

void ApplyGradient(Words& words, int64_t gradient) {
  for (int64_t i = 0; i < kWords; ++i) words[i] = MixWords(words[i] + i, gradient);
}

Words WordsAfter(int64_t updates) {
  Words words = {};
  while (updates-- > 0) ApplyGradient(words, GradientOf(words, {0, kWords}));
  return words;
}

v1::RankReport ReportGradient(const Words& words, const ElasticSession& session) {
  const std::vector<int>& members = session.members();
  const int64_t place = std::ranges::find(members, session.rank()) - members.begin();
  v1::RankReport report;
  report.set_samples(GradientOf(words, EvenShare({0, kWords}, std::ssize(members), place)));
  return report;
}

int64_t SumOfGradients(const std::vector<v1::RankReport>& reports) {
  int64_t sum = 0;
  for (const v1::RankReport& report : reports) sum += report.samples();
  return sum;
}

// Trains as the engine does. With `sharded`, a rank keeps only its own words.
class RedoingTrainer : public TrainState {
 public:
  RedoingTrainer(SimulatedTrainer& link, bool sharded) : session_(link, {}), sharded_(sharded) {}

  absl::Status Run() {
    while (!session_.AwaitGeneration()) {
      absl::Status status = RunGeneration();
      if (!IsPeerLost(status)) return status;
      session_.Stall(status);
    }
    return absl::CancelledError();
  }

 private:
  absl::Status RunGeneration() {
    const int64_t before = step_;
    DDP_ASSIGN_OR_RETURN(const RecoveryPlan plan, session_.Join(*this));
    ShardMap needs(session_.group().size(), ShardedRanges());
    for (int rank = 0; sharded_ && rank < std::ssize(needs); ++rank) {
      const Range own = EvenShare({0, kWords}, std::ssize(needs), rank);
      needs[rank] = {{own.first * kWordBytes, own.end * kWordBytes}};
    }
    DDP_RETURN_IF_ERROR(session_.HandOver(plan, *this, needs));
    has_ = needs[session_.rank()];
    EXPECT_TRUE(sharded_ || step_ >= before) << "a replica went back from step " << before;
    for (; step_ < kSimulatedSteps; ++step_) {
      DDP_ASSIGN_OR_RETURN(const auto reports,
                           session_.AllGather(ReportGradient(words_, session_)));
      EXPECT_EQ(SumOfGradients(reports), GradientOf(WordsAfter(step_), {0, kWords})) << step_;
      ApplyGradient(words_, SumOfGradients(reports));
    }
    return Barrier(session_.group());
  }

  v1::StateOffer Offer() const override {
    v1::StateOffer offer;
    if (step_ == 0) return offer;
    offer.mutable_version()->set_step(step_);
    offer.add_shards()->set_first(has_[0].first);
    offer.mutable_shards(0)->set_end(has_[0].end);
    return offer;
  }
  absl::Status Restart(const SavedState* /*checkpoint*/) override {
    step_ = 0, words_ = {};
    return absl::OkStatus();
  }
  absl::StatusOr<SavedState> SaveReplicated() override {
    SavedState saved;
    saved.header.set_steps(step_);
    return saved;
  }
  std::vector<Range> ShardedRanges() const override { return {{0, kWords * kWordBytes}}; }
  absl::Status ReadShard(Range range, std::span<std::byte> into) override {
    EXPECT_TRUE(Without({range}, has_).empty());
    std::memcpy(into.data(), &words_[range.first / kWordBytes], into.size());
    return absl::OkStatus();
  }
  absl::Status Adopt(Delivery delivery) override {
    if (delivery.replicated) step_ = delivery.replicated->header.steps();
    const StateShard& shard = delivery.shard;
    if (shard.empty()) return absl::OkStatus();
    const Range range = shard.ranges()[0];
    words_ = {};
    std::memcpy(&words_[range.first / kWordBytes], shard.At(range).data(), range.size());
    return absl::OkStatus();
  }

  ElasticSession session_;
  const bool sharded_;
  int64_t step_ = 0;
  Words words_ = {};
  std::vector<Range> has_;
};

// Trains as a script does, with two updates a step. Nothing here can go back.
absl::Status TrainInLockstep(SimulatedTrainer& link) {
  ElasticSession session(link, {.commit_rule = CommitRule::kBarrier});
  Lockstep lockstep(session, {});
  int64_t step = 0;
  Words words = {};
  const Lockstep::Snapshot snapshot = [&] {
    SavedState saved = {.values = {{reinterpret_cast<const char*>(words.data()), sizeof words}}};
    saved.header.set_steps(step);
    return saved;
  };
  DDP_ASSIGN_OR_RETURN(const SavedState first, lockstep.Enter(snapshot));
  std::memmove(words.data(), first.values[0].data(), sizeof words);
  for (step = first.header.steps(); step < kSimulatedSteps;) {
    if (step > first.header.steps()) DDP_RETURN_IF_ERROR(lockstep.Admit(snapshot));
    if (lockstep.is_leaving()) return absl::CancelledError();
    lockstep.BeginStep(++step);
    for (const int64_t update : {2 * step - 1, 2 * step}) {
      int64_t gradient = 0;
      const absl::Status committed = lockstep.Commit([&]() -> absl::Status {
        DDP_ASSIGN_OR_RETURN(const auto reports,
                             lockstep.AllGather("a sum", ReportGradient(words, session)));
        gradient = SumOfGradients(reports);
        return absl::OkStatus();
      });
      // A rank that was away may return behind the others or, while they redo a sum, ahead of them.
      EXPECT_TRUE(!absl::IsAborted(committed) || link.anyone_was_cut_off())
          << "a rank had to start again, although all were in every generation";
      DDP_RETURN_IF_ERROR(committed);
      ApplyGradient(words, gradient);
      EXPECT_EQ(words, WordsAfter(update));
    }
  }
  return absl::OkStatus();
}

// Up to five more faults follow the first, often within the recovery from it.
void StrikeAtEveryMessage(const SimulatedCluster::Body& body) {
  const char* given = std::getenv("DDP_SIMULATION_SEED");
  std::mt19937 random(given != nullptr ? std::atoi(given) : 1);
  const int messages = SimulatedCluster(random(), {}, body).Run(kSimulatedRanks);
  ASSERT_GT(messages, 12 * kSimulatedSteps);
  constexpr Fault kFaults[] = {Fault::kDeath, Fault::kCutOff, Fault::kGlitch};
  for (int first = 0; first < messages && !::testing::Test::HasFailure(); ++first) {
    for (const Fault fault : kFaults) {
      std::map<int, Fault> faults = {{first, fault}};
      for (int at = first, more = static_cast<int>(random() % 6); more > 0; --more)
        faults[at += 1 + static_cast<int>(random() % 40)] = kFaults[random() % 3];
      SCOPED_TRACE(absl::StrCat("faults from message ", first, " on"));
      SimulatedCluster(random(), faults, body).Run(kSimulatedRanks);
    }
  }
}

TEST(Recovery, ReplicasThatRedoAStepSurviveAFaultAtEveryMessage) {
  StrikeAtEveryMessage([](SimulatedTrainer& link) { return RedoingTrainer(link, false).Run(); });
}

TEST(Recovery, ShardsThatRedoAStepSurviveAFaultAtEveryMessage) {
  StrikeAtEveryMessage([](SimulatedTrainer& link) { return RedoingTrainer(link, true).Run(); });
}

TEST(Recovery, RanksInLockstepSurviveAFaultAtEveryMessage) {
  StrikeAtEveryMessage(TrainInLockstep);
}

}  // namespace
}  // namespace ddp::runtime
