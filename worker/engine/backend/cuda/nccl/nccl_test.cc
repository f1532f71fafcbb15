#include "worker/engine/backend/cuda/nccl/nccl_test.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "worker/engine/backend/cuda/executable.h"
#include "worker/engine/backend/cuda/feed.h"

namespace ddp::engine::cuda {
namespace {

constexpr auto kPatience = std::chrono::seconds(60);
constexpr int kCommunicators = 2;
constexpr int kReplays = 2 * kQueueDepth;

// The memory is four vectors. Each travels in two parts, of sizes that NCCL treats differently.
constexpr int64_t kFloats = 1 << 18;
constexpr int64_t kFew = 64;
constexpr FloatPtr kSource;
constexpr FloatPtr kInbox = kSource + kFloats;
constexpr FloatPtr kSum = kInbox + kFloats;
constexpr FloatPtr kZeroed = kSum + kFloats;

std::vector<Transfer> InTwoParts(FloatPtr vector) {
  return {TransferOf(0, vector, kFew), TransferOf(0, vector + kFew, kFloats - kFew)};
}

absl::Status Fill(Gpu& gpu, FloatPtr vector, const std::vector<float>& values) {
  return gpu.Copy(vector.In(gpu.memory()), values.data(), kFloats * sizeof(float));
}

// Small whole numbers, so that their sums are exact.
std::vector<float> Ramp(int factor) {
  std::vector<float> values(kFloats);
  for (int64_t i = 0; i < kFloats; ++i) values[i] = static_cast<float>(factor * (i % 1021 + 1));
  return values;
}

absl::Status Expect(Gpu& gpu, FloatPtr vector, int factor, absl::string_view what) {
  std::vector<float> values(kFloats);
  DDP_RETURN_IF_ERROR(gpu.Copy(values.data(), vector.In(gpu.memory()), kFloats * sizeof(float)));
  if (values == Ramp(factor)) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(what, " gave wrong data"));
}

absl::Status TestCommunicator(Gpu& gpu, const std::stop_token& over) {
  DDP_RETURN_IF_ERROR(gpu.ConnectToItself(over));
  const Table no_data;
  const CudaFeed feed(gpu, no_data, 0);
  const CommandList list = {&feed,
                            {{.work = Exchange{InTwoParts(kSource), InTwoParts(kInbox)}},
                             {1, {0}, AddVectors{kSum, kSum, kInbox, kFloats}},
                             {0, {1}, AllReduce{kSum, kFloats}},
                             {.work = AllReduce{kZeroed, kFloats, false}}}};
  DDP_ASSIGN_OR_RETURN(const auto executable, RecordExecutable(gpu, list));

  for (const auto& [vector, factor] : {std::pair(kSource, 1), {kInbox, 7}, {kSum, 0}, {kZeroed, 7}})
    DDP_RETURN_IF_ERROR(Fill(gpu, vector, Ramp(factor)));
  for (int launched = 0; launched < kReplays; launched += kQueueDepth) {
    for (int i = 0; i < kQueueDepth; ++i) DDP_RETURN_IF_ERROR(executable->Launch({}, {}));
    for (int i = 0; i < kQueueDepth; ++i) DDP_RETURN_IF_ERROR(gpu.Collect().status());
  }
  DDP_RETURN_IF_ERROR(Expect(gpu, kSum, kReplays, "a graph's send, receive and all-reduce"));
  DDP_RETURN_IF_ERROR(Expect(gpu, kZeroed, 0, "a graph's all-reduce of zeros"));

  // The first Collect finds a wrong token, and aborts while the next launch is in flight.
  gpu.RaiseAbortFlag();
  for (int i = 0; i < kQueueDepth; ++i) DDP_RETURN_IF_ERROR(executable->Launch({}, {}));
  for (int i = 0; i < kQueueDepth; ++i) {
    const absl::Status collected = gpu.Collect().status();
    if (collected.ok()) return absl::DataLossError("a launch counted after an abort");
    if (!runtime::IsPeerLost(collected)) return collected;
  }
  return gpu.AwaitIdle();
}

}  // namespace

absl::StatusOr<std::string> TestNccl(int index) {
  DDP_ASSIGN_OR_RETURN(const std::unique_ptr<Gpu> gpu, Gpu::Open(index));
  DDP_RETURN_IF_ERROR(gpu->Reserve((kZeroed + kFloats).address()));
  const std::stop_source over;
  const std::jthread timer([&over](const std::stop_token& done) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, done, kPatience, [] { return false; });
    if (!done.stop_requested()) over.request_stop();
  });
  for (int i = 0; i < kCommunicators; ++i) {
    const absl::Status status = TestCommunicator(*gpu, over.get_token());
    if (status.ok()) continue;
    return absl::InternalError(
        absl::StrCat("NCCL: ",
                     over.stop_requested() ? absl::StrCat("no answer in ", kPatience.count(), " s")
                                           : std::string(status.message()),
                     ". Jobs on several GPUs need it. Run again with NCCL_DEBUG=INFO to see why."));
  }
  return "NCCL on one rank: transfers, all-reduces and tokens in a graph, and an abort, all work";
}

}  // namespace ddp::engine::cuda
