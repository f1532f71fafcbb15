// Three ranks on the stand-in, of which one fails at every point where it can.
// DDP_STAND_IN_SEED chooses that rank, and which copies its abort skips.

#include <random>

#include <onnx/onnx_pb.h>

#include "common/job/job_file.h"
#include "tests/cuda_stand_in/forked_ranks.h"
#include "tests/cuda_stand_in/machine.h"
#include "tests/support/helpers.h"
#include "worker/engine/backend/cuda/cuda_device.h"
#include "worker/engine/train/step_executor.h"
#include "worker/runtime/comm/host_process_group.h"

namespace ddp::engine {
namespace {

constexpr int kRanks = 3;
constexpr int kSteps = 3;  // The middle one has stale data before it and a launch behind it.
constexpr int kFeatures = 4;
constexpr int kClasses = 3;
constexpr int kSamples = 16;  // The last batch is short, so it has a graph of its own.

struct Variant {
  const char* name;
  Strategy strategy;
  const char* reduction = "exact";
  int width = 8;
};

void PrintTo(const Variant& variant, std::ostream* out) { *out << variant.name; }

void Describe(onnx::ValueInfoProto& value, const std::string& name, int size) {
  value.set_name(name);
  onnx::TypeProto::Tensor& type = *value.mutable_type()->mutable_tensor_type();
  type.set_elem_type(onnx::TensorProto::FLOAT);
  type.mutable_shape()->add_dim()->set_dim_param("batch");
  type.mutable_shape()->add_dim()->set_dim_value(size);
}

std::string ThreeLinearLayers(int width, std::mt19937& random) {
  const int sizes[] = {kFeatures, width, width, kClasses};
  onnx::ModelProto model;
  model.set_ir_version(8);
  model.add_opset_import()->set_version(17);
  onnx::GraphProto& graph = *model.mutable_graph();
  for (int layer = 0; layer < 3; ++layer) {
    onnx::TensorProto& weight = *graph.add_initializer();
    weight.set_name(absl::StrCat("w", layer));
    weight.set_data_type(onnx::TensorProto::FLOAT);
    weight.add_dims(sizes[layer]);
    weight.add_dims(sizes[layer + 1]);
    for (int i = 0; i < sizes[layer] * sizes[layer + 1]; ++i)
      weight.add_float_data(std::uniform_real_distribution<float>(-0.2F, 0.2F)(random));
    onnx::NodeProto& node = *graph.add_node();
    node.set_op_type("MatMul");
    node.add_input(absl::StrCat("x", layer));
    node.add_input(weight.name());
    node.add_output(absl::StrCat("x", layer + 1));
  }
  Describe(*graph.add_input(), "x0", kFeatures);
  Describe(*graph.add_output(), "x3", kClasses);
  return model.SerializeAsString();
}

Workload SmallJob(const TempFolder& folder, const Variant& variant) {
  std::mt19937 random(1);
  folder.Write("model.onnx", ThreeLinearLayers(variant.width, random));
  std::string rows;
  for (int sample = 0; sample < kSamples; ++sample) {
    if (sample == 0) rows = "a,b,c,d,label\n";
    for (int i = 0; i < kFeatures; ++i) absl::StrAppend(&rows, random() % 9, ",");
    absl::StrAppend(&rows, sample % kClasses, "\n");
    if (sample == 5) folder.Write("test.csv", rows);
  }
  folder.Write("train.csv", rows);
  const std::string job = folder.Write("job.yaml", R"(
model: model.onnx
data: {train: {inputs: train.csv}, test: {inputs: test.csv}}
optimizer: {lr: 0.01, momentum: 0.9}
clip_grad_norm: 0.1
global_batch: 6
micro_batch: 1
epochs: 1
output: out
)");
  return Workload::Load(LoadJobFile(job, {absl::StrCat("reduction=", variant.reduction)}).value(),
                        {})
      .value();
}

// All that a rank has accepted as true.
struct Beliefs {
  std::vector<std::vector<float>> results;
  int steps = 0;
};

class Rank {
 public:
  Rank(runtime::Membership membership, const Workload& workload, Strategy strategy)
      : membership_(std::move(membership)),
        workload_(workload),
        strategy_(strategy),
        device_(cuda::OpenCudaDevice(membership_.rank, 90, {.kind = "cuda"}).value()),
        executor_(*device_, workload) {}

  absl::Status Join() {
    ReportProgress();
    over_ = {};
    membership_.over = over_.get_token();
    DDP_ASSIGN_OR_RETURN(group_, runtime::JoinHostProcessGroup(membership_));
    DDP_RETURN_IF_ERROR(executor_.Connect(*group_).status());
    return Vote(false).status();
  }

  // Warms up, captures, and goes back to the initial state.
  absl::Status Prepare() {
    DDP_RETURN_IF_ERROR(executor_.TakePlace(membership_.rank, kRanks, strategy_));
    DeviceState& state = executor_.state();
    state.Set(runtime::StateShard(state.InitialValues(workload_.state_size())));
    return state.Place();
  }

  // Some steps, and an evaluation.
  absl::Status Work(int steps, Beliefs& beliefs) {
    DDP_RETURN_IF_ERROR(executor_.Train({0, steps}, {}, [&](const BatchStats& stats) {
      beliefs.results.push_back({stats.loss, stats.correct});
      ++beliefs.steps;
      return absl::OkStatus();
    }));
    DDP_ASSIGN_OR_RETURN(const EvalMetrics score,
                         executor_.Evaluate(Phase::kTest, [](Range) { return absl::OkStatus(); }));
    beliefs.results.push_back({static_cast<float>(score.loss), static_cast<float>(score.correct)});
    return absl::OkStatus();
  }

  // As a Trainer ends a generation, and then waits for the others to do so.
  void Leave(const absl::Status& status) {
    EXPECT_TRUE(status.ok() || runtime::IsPeerLost(status)) << status;
    if (!status.ok()) executor_.Disconnect();
    Vote(false).IgnoreError();
    executor_.Disconnect();
  }

  Beliefs WorkUndisturbed(int steps) {
    Beliefs beliefs;
    EXPECT_EQ(Join(), absl::OkStatus());
    EXPECT_EQ(Prepare(), absl::OkStatus());
    EXPECT_EQ(Work(steps, beliefs), absl::OkStatus());
    Leave(absl::OkStatus());
    return beliefs;
  }

  // The weights and the optimizer's vectors that it owns.
  std::vector<float> State() {
    return executor_.state().ReadValues(workload_.state_size()).value();
  }

  // Only this rank hears of it. The others go on until they wait for it in vain.
  void EndGeneration() { over_.request_stop(); }

  // Whether any rank's generation was ended. All ranks stop here once one has failed the test.
  bool AnyEnded() {
    if (::testing::Test::HasFailure()) Die();
    const absl::StatusOr<bool> any = Vote(over_.stop_requested());
    if (!any.ok()) Die();
    return *any;
  }

 private:
  // Waits for all ranks, even once the generation is over. Returns whether any said yes.
  absl::StatusOr<bool> Vote(bool own) const {
    bool any = own;
    for (int peer = 0; peer < kRanks; ++peer) {
      if (peer != membership_.rank) membership_.mailbox->Send(peer, own ? "yes" : "no");
    }
    for (int peer = 0; peer < kRanks; ++peer) {
      if (peer == membership_.rank) continue;
      DDP_ASSIGN_OR_RETURN(const std::string theirs, membership_.mailbox->Receive(peer));
      any |= theirs == "yes";
    }
    return any;
  }

  runtime::Membership membership_;
  const Workload& workload_;
  Strategy strategy_;
  std::stop_source over_;
  std::unique_ptr<runtime::ProcessGroup> group_;
  std::unique_ptr<Device> device_;
  StepExecutor executor_;
};

class RankFault : public ::testing::TestWithParam<Variant> {
 protected:
  // `body` is told whether its rank is the one to fail.
  void OnEveryRank(const std::function<void(Rank&, bool)>& body) {
    RunForkedRanks(kRanks, [&](const runtime::Membership& membership) {
      setenv("DDP_STAND_IN_GPUS", "3", 1);
      Rank rank(membership, workload_, GetParam().strategy);
      body(rank, membership.rank == stand_in::Setting("SEED", 1) % kRanks);
    });
  }

  TempFolder folder_;
  Workload workload_ = SmallJob(folder_, GetParam());
};

TEST_P(RankFault, AnAbortAtAnyPointChangesNoResult) {
  OnEveryRank([](Rank& rank, bool fails) {
    Beliefs truth;
    std::vector<std::vector<float>> states;
    for (int steps = 0; steps <= kSteps; ++steps) {
      truth = rank.WorkUndisturbed(steps);
      states.push_back(rank.State());
    }
    std::set<int> steps_seen;
    int point = 0;
    do {
      SCOPED_TRACE(absl::StrCat("an abort at point ", point));
      ASSERT_EQ(rank.Join(), absl::OkStatus());
      ASSERT_EQ(rank.Prepare(), absl::OkStatus());
      if (fails) stand_in::InterruptAfter(point++, [&] { rank.EndGeneration(); });
      Beliefs beliefs;
      const absl::Status status = rank.Work(kSteps, beliefs);
      stand_in::InterruptAfter(0, nullptr);
      rank.Leave(status);
      EXPECT_TRUE(std::equal(beliefs.results.begin(), beliefs.results.end(), truth.results.begin()))
          << "it accepted wrong data";
      EXPECT_TRUE(rank.State() == states[beliefs.steps])
          << "its state is not that of step " << beliefs.steps;
      if (!status.ok()) steps_seen.insert(beliefs.steps);
      if (!fails) ++point;
    } while (rank.AnyEnded());
    EXPECT_EQ(std::ssize(steps_seen), kSteps + 1);
  });
}

TEST_P(RankFault, AGenerationMayEndAtAnyPointOfACapture) {
  OnEveryRank([](Rank& rank, bool fails) {
    const Beliefs truth = rank.WorkUndisturbed(kSteps);
    int point = 0;
    do {
      ASSERT_EQ(rank.Join(), absl::OkStatus());
      stand_in::OnNcclPoll() = [&, polls = 0]() mutable {
        if (fails && stand_in::Capturing() && polls++ == point) rank.EndGeneration();
      };
      rank.Leave(rank.Prepare());
      stand_in::OnNcclPoll() = nullptr;
      ++point;
    } while (rank.AnyEnded());
    EXPECT_GT(point, 1);
    EXPECT_EQ(rank.WorkUndisturbed(kSteps).results, truth.results);
  });
}

// Every point needs new processes, in which no kernel is loaded yet.
TEST_P(RankFault, APeerMayDieAtAnyPointOfTheWarmUp) {
  const std::string survived = folder_.path() + "/survived";
  int point = 0;
  for (; !std::filesystem::exists(survived) && !HasFailure(); ++point) {
    SCOPED_TRACE(absl::StrCat("a death at point ", point));
    OnEveryRank([&](Rank& rank, bool fails) {
      ASSERT_EQ(rank.Join(), absl::OkStatus());
      if (fails) stand_in::InterruptAfter(point, Die);
      absl::Status status = rank.Prepare();
      if (fails) {
        folder_.Write("survived", "");
        Die();
      }
      Beliefs beliefs;
      if (status.ok()) status = rank.Work(kSteps, beliefs);
      EXPECT_TRUE(runtime::IsPeerLost(status)) << status;
      rank.Leave(status);
    });
  }
  EXPECT_GT(point, 1);
}

// Unlike a dead peer, a frozen one causes no error. Only the generation's end frees the others.
TEST_P(RankFault, APeerMayFreezeBeforeTheWarmUp) {
  OnEveryRank([](Rank& rank, bool fails) {
    rank.WorkUndisturbed(kSteps);
    for (int point = 0; point < 12; ++point) {
      ASSERT_EQ(rank.Join(), absl::OkStatus());
      stand_in::OnNcclPoll() = [&, polls = 0]() mutable {
        if (polls++ == point) rank.EndGeneration();
      };
      const absl::Status status = fails ? absl::OkStatus() : rank.Prepare();
      stand_in::OnNcclPoll() = nullptr;
      EXPECT_EQ(runtime::IsPeerLost(status), !fails);
      rank.Leave(status);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Layouts, RankFault,
                         ::testing::Values(Variant{"Replicas"},
                                           Variant{"Buckets", {}, "exact", 256},
                                           Variant{"AllReduce", {}, "fast"},
                                           Variant{"Sharded", {Strategy::kSharded}},
                                           Variant{"Pipeline", {Strategy::kModelParallel, 3}},
                                           Variant{"IdleRank", {Strategy::kModelParallel, 2}}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace ddp::engine
