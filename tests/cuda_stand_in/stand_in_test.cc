// A wiring check is worth only what it can catch.

#include <unistd.h>

#include "common/os/subprocess.h"
#include "tests/cuda_stand_in/cudnn_descriptor.h"
#include "tests/support/helpers.h"
#include "worker/engine/backend/cpu/lower.h"
#include "worker/engine/backend/cuda/gpu.h"
#include "worker/engine/backend/cuda/libraries/conv.h"
#include "worker/engine/backend/cuda/libraries/matmul.h"
#include "worker/engine/backend/cuda/lower/lower.h"

namespace ddp::engine::cuda {
namespace {

TEST(BackEnds, HaveKernelsForTheSameOperators) {
  std::vector<Op> all;
  for (const auto& [op, kernel] : cpu::KernelTable()) all.push_back(op);
  EXPECT_EQ(KernelTable(), all);
  EXPECT_EQ(std::ssize(all), static_cast<int>(Op::kCount));
}

class StandIn : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(gpu_->Reserve({kFloats * FloatPtr::kSize}), absl::OkStatus()); }
  void BeginCapture() { cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal); }
  float* memory() const { return FloatPtr().In(gpu_->memory()); }

  // Joins a forked twin as rank 0 or 1.
  static std::unique_ptr<NcclGroup> JoinTwin(int& rank) {
    // Rank 0 writes to a pipe, and rank 1 reads from it.
    struct OneWay : runtime::ProcessGroup {
      OneWay(int rank, const Pipe& through)
          : ProcessGroup({.rank = rank, .size = 2}), pipe(through) {}
      absl::Status Exchange(std::span<const runtime::PeerBuffer> sends,
                            std::span<const runtime::PeerBuffer> receives) override {
        for (const auto& [peer, data] : sends)
          EXPECT_EQ(write(pipe.write.get(), data.data(), data.size()), std::ssize(data));
        for (const auto& [peer, data] : receives)
          EXPECT_EQ(read(pipe.read.get(), data.data(), data.size()), std::ssize(data));
        return absl::OkStatus();
      }
      std::string Describe() const override { return "a pipe"; }
      const Pipe& pipe;
    };
    const Pipe pipe = Pipe::Create().value();
    rank = fork() == 0 ? 1 : 0;
    setenv("DDP_STAND_IN_GPUS", "2", 1);
    cudaSetDevice(rank);
    OneWay hosts(rank, pipe);
    return NcclGroup::Join(hosts).value();
  }

  static constexpr int64_t kFloats = 4096;
  std::unique_ptr<Gpu> gpu_ = Gpu::Open(0).value();
  cudaStream_t stream_ = gpu_->main_stream();
};

TEST_F(StandIn, RejectsHostMemoryAsDeviceMemoryAndTheReverse) {
  std::vector<float> host(64);
  EXPECT_DEATH(Launch(Add{host.data(), memory(), memory(), 64}, stream_), "host pointer");
  const Matmul matmul = Matmul::Plan(gpu_->cublas(), {4, 4, 4}).value();
  EXPECT_DEATH(
      matmul.Run(stream_, host.data(), memory(), nullptr, memory(), memory()).IgnoreError(),
      "not device memory");
  EXPECT_DEATH(*static_cast<volatile float*>(memory()) = 1, "");
}

TEST_F(StandIn, RejectsAShortWorkspace) {
  float* near_the_end = memory() + kFloats - 64;
  const Matmul matmul = Matmul::Plan(gpu_->cublas(), {4, 4, 4}).value();
  EXPECT_DEATH(
      matmul.Run(stream_, memory(), memory(), nullptr, memory(), near_the_end).IgnoreError(),
      "past the end");
  const Lane lane = gpu_->LaneAt(0).value();
  CudnnPlanner planner(lane.cudnn);
  const CudnnPlan& conv = *PlanConv(planner, {.window = {1, 1, 1}}).value();
  EXPECT_DEATH(RunConv(conv, lane.cudnn, memory(), memory(), memory(), near_the_end).IgnoreError(),
               "past the end");
}

TEST_F(StandIn, PlansEachConvolutionOnce) {
  CudnnPlanner planner(gpu_->LaneAt(0)->cudnn);
  ConvProblem problem = {.window = {1, 4, 4}};
  const CudnnPlan* plan = PlanConv(planner, problem).value();
  const size_t descriptors = stand_in::Descriptor::Live().size();
  EXPECT_EQ(PlanConv(planner, problem).value(), plan);
  EXPECT_EQ(stand_in::Descriptor::Live().size(), descriptors);
  problem.window.groups = 2;
  EXPECT_NE(PlanConv(planner, problem).value()->engine, plan->engine);
}

TEST_F(StandIn, RejectsWhatACaptureForbids) {
  EXPECT_DEATH((BeginCapture(), gpu_->Reserve({1}).IgnoreError()), "during a capture");
  EXPECT_DEATH((BeginCapture(), cudaStreamQuery(stream_)), "synchronisation during a capture");
  cudaStream_t branch = gpu_->LaneAt(1)->stream;
  Event fork;
  ASSERT_EQ(CreateEvent(fork), absl::OkStatus());
  const auto leave_a_branch_open = [&] {
    BeginCapture();
    cudaEventRecord(fork.get(), stream_);
    cudaStreamWaitEvent(branch, fork.get(), 0);
    cudaMemsetAsync(memory(), 0, 4, branch);
    cudaGraph_t graph = nullptr;
    cudaStreamEndCapture(stream_, &graph);
  };
  EXPECT_DEATH(leave_a_branch_open(), "did not rejoin");
}

TEST_F(StandIn, RejectsUnmatchedSends) {
  const auto send_more_than_is_received = [&] {
    int rank = 0;
    const auto group = JoinTwin(rank);
    group
        ->Enqueue(
            rank == 0 ? Exchange{.sends = {{1, {}, 32}}} : Exchange{.receives = {{0, {}, 28}}},
            memory(), stream_)
        .IgnoreError();
    gpu_->AwaitIdle().IgnoreError();
  };
  EXPECT_DEATH(send_more_than_is_received(), "do not match");
}

}  // namespace
}  // namespace ddp::engine::cuda
