#include "worker/engine/backend/cuda/executable.h"

#include <algorithm>

#include "common/base/stopwatch.h"
#include "worker/engine/backend/cuda/feed.h"

namespace ddp::engine::cuda {
namespace {

struct UpdateMemory {
  std::map<const std::vector<UpdateChunk>*, DeviceMemory> chunks;
  DeviceMemory squares;
};

class CudaExecutable : public Executable {
 public:
  CudaExecutable(Gpu& gpu, const CudaFeed& feed, Profiler* profiler)
      : gpu_(gpu), feed_(feed), profiler_(profiler) {}
  ~CudaExecutable() override { gpu_.graphs().erase(this); }

  absl::Status Launch(std::span<const int64_t> rows, const StepValues& values) override {
    const Stopwatch watch;
    DDP_RETURN_IF_ERROR(feed_.Select(rows));
    gpu_.times().load += watch.Seconds();
    if (profiler_ != nullptr) profiler_->Count(laps);
    return gpu_.Launch(*this, values);
  }

  UpdateMemory update_memory;
  Profile laps;

 private:
  Gpu& gpu_;
  const CudaFeed& feed_;
  Profiler* profiler_;
};

// Puts a list's commands on their streams, for real or into a capture.
class Issuer {
 public:
  Issuer(Gpu& gpu, const CommandList& list, UpdateMemory& memory, Profiler* profiler)
      : gpu_(gpu),
        profiler_(profiler),
        list_(list),
        update_(std::get_if<Update>(&list.commands.back().work)),
        update_memory_(memory),
        surroundings_{gpu.memory(), gpu.step(),
                      static_cast<const CudaFeed*>(list.feed)->Sources()} {}

  // Creates all that Issue needs, since a capture allows no allocation.
  absl::Status Prepare() {
    DDP_ASSIGN_OR_RETURN(lanes_[0], gpu_.LaneAt(0));
    for (const Command& command : list_.commands) {
      if (std::holds_alternative<RunProgram>(command.work)) last_run_[command.stream] = &command;
      DDP_ASSIGN_OR_RETURN(lanes_[command.stream],
                           gpu_.LaneAt(profiler_ == nullptr ? command.stream : 0));
      for (const int earlier : command.after) DDP_RETURN_IF_ERROR(CreateEvent(finished_[earlier]));
      if (const auto* work = std::get_if<SquareSums>(&command.work))
        DDP_RETURN_IF_ERROR(Upload(work->chunks));
    }
    if (update_ != nullptr) {
      const std::vector<UpdateChunk>& chunks = *update_->chunks;
      DDP_RETURN_IF_ERROR(Upload(update_->chunks));
      DDP_RETURN_IF_ERROR(
          gpu_.Allocate(update_memory_.squares, (std::ssize(chunks) + 1) * int64_t{sizeof(float)}));
    }
    return CreateEvent(handover_);
  }

  // The libraries load kernels and connect to peers on first use, which a capture forbids. Loading
  // waits for the GPU, so nothing may be launched for the first time behind a transfer, whose peer
  // may be dead. Hence the kernels run without the transfers, and then those one at a time.
  absl::Status WarmUp() {
    DDP_RETURN_IF_ERROR(Issue(Part::kKernels));
    DDP_RETURN_IF_ERROR(gpu_.AwaitIdle());
    for (const Command& command : list_.commands) {
      if (IsCollective(command)) DDP_RETURN_IF_ERROR(gpu_.Complete(Do(command, lanes_[0])));
    }
    return communicates() ? gpu_.Complete(gpu_.tokens().Enqueue()) : absl::OkStatus();
  }

  enum class Part { kKernels, kAll };

  absl::Status Issue(Part part) {
    cudaStream_t main = gpu_.main_stream();
    DDP_CUDA(Launch(Stamp{gpu_.Clock(0)}, main));
    laps_.clear();
    if (profiler_ != nullptr) DDP_RETURN_IF_ERROR(profiler_->BeginStep());
    for (const auto& [index, lane] : lanes_) DDP_RETURN_IF_ERROR(Order(main, lane.stream));
    absl::Status status = IssueCommands(part);
    // Even after a failure, a capture can end only once its streams have rejoined.
    for (const auto& [index, lane] : lanes_) status.Update(Order(lane.stream, main));
    DDP_RETURN_IF_ERROR(status);
    if (part == Part::kAll && communicates()) DDP_RETURN_IF_ERROR(gpu_.tokens().Enqueue());
    const Conclude conclusion = gpu_.Conclusion(list_.stats);
    DDP_CUDA(Launch(conclusion, main));
    if (part != Part::kAll || update_ == nullptr) return absl::OkStatus();
    DDP_RETURN_IF_ERROR(IssueUpdate(conclusion.outcome, main));
    return EndLap("update");
  }

  const Profile& laps() const { return laps_; }

 private:
  static bool IsCollective(const Command& command) {
    return std::holds_alternative<Exchange>(command.work) ||
           std::holds_alternative<AllReduce>(command.work);
  }
  // If one rank's list has a collective, even an empty one, every rank's has.
  bool communicates() const { return std::ranges::any_of(list_.commands, IsCollective); }

  absl::Status EndLap(const std::string& name, int64_t calls = 1, double flops = 0) {
    if (profiler_ == nullptr) return absl::OkStatus();
    laps_[name].calls += calls;
    laps_[name].flops += flops;
    return profiler_->EndLap(name);
  }

  absl::Status IssueCommands(Part part) {
    for (int index = 0; index < std::ssize(list_.commands); ++index) {
      const Command& command = list_.commands[index];
      const Lane lane = lanes_[command.stream];
      for (const int earlier : command.after)
        DDP_CUDA(cudaStreamWaitEvent(lane.stream, finished_[earlier].get(), 0));
      if (part == Part::kAll || !IsCollective(command)) DDP_RETURN_IF_ERROR(Do(command, lane));
      if (part == Part::kAll && IsCollective(command))
        DDP_RETURN_IF_ERROR(EndLap("exchange, with waiting"));
      if (finished_.contains(index)) DDP_CUDA(cudaEventRecord(finished_[index].get(), lane.stream));
      if (last_run_[command.stream] == &command)
        DDP_CUDA(Launch(Stamp{gpu_.Clock(1 + command.stream)}, lane.stream));
    }
    return absl::OkStatus();
  }

  absl::Status Upload(const Chunks& chunks) {
    return gpu_.Upload(update_memory_.chunks[chunks.get()], std::as_bytes(std::span(*chunks)));
  }

  SquareChunks SquaresOf(const Chunks& chunks, FloatPtr sums, float* squares) const {
    return {At(list_.stats),
            static_cast<const UpdateChunk*>(update_memory_.chunks.at(chunks.get()).get()), At(sums),
            squares, std::ssize(*chunks)};
  }

  absl::Status IssueUpdate(const Outcome* outcome, cudaStream_t stream) const {
    auto* total = static_cast<float*>(update_memory_.squares.get());
    const int64_t shared = update_->square_count;
    SquareChunks gradient =
        SquaresOf(update_->chunks, update_->sums, shared == 0 ? total + 1 : At(update_->squares));
    if (update_->rule.largest_norm > 0) {
      if (shared == 0) DDP_CUDA(Launch(gradient, stream));
      const auto count = static_cast<int32_t>(shared == 0 ? gradient.chunk_count : shared);
      DDP_CUDA(Launch(SumSlices{{gradient.squares}, {total}, 1, count, 1, 1}, stream));
    }
    gradient.squares = total;
    DDP_CUDA(
        Launch(UpdateChunks{gradient, outcome, gpu_.step(), At(update_->weights),
                            At(update_->first_moment), At(update_->second_moment), update_->rule},
               stream));
    return absl::OkStatus();
  }

  float* At(FloatPtr place) const { return place.In(gpu_.memory()); }

  absl::Status Order(cudaStream_t first, cudaStream_t second) {
    if (first == second) return absl::OkStatus();
    DDP_CUDA(cudaEventRecord(handover_.get(), first));
    DDP_CUDA(cudaStreamWaitEvent(second, handover_.get(), 0));
    return absl::OkStatus();
  }

  absl::Status Do(const Command& command, Lane lane) {
    return std::visit([&](const auto& work) { return Do(work, lane); }, command.work);
  }
  absl::Status Do(const RunProgram& run, Lane lane) {
    const auto& program = *static_cast<const CudaProgram*>(run.program);
    return program.Enqueue(run, surroundings_, lane, [&](int64_t index) {
      const Node& node = program.graph.nodes[index];
      return EndLap(NameOf(node.op), std::ssize(program.calls[index]),
                    2 * static_cast<double>(MultiplyAdds(node)));
    });
  }
  absl::Status Do(const AddVectors& add, Lane lane) {
    DDP_CUDA(Launch(Add{At(add.left), At(add.right), At(add.out), add.count}, lane.stream));
    return EndLap("add to the tree");
  }
  absl::Status Do(const SquareSums& work, Lane lane) {
    DDP_CUDA(Launch(SquaresOf(work.chunks, work.sums, At(work.squares)), lane.stream));
    return EndLap("update");
  }
  static absl::Status Do(const PackWeights& /*pack*/, Lane /*lane*/) {
    return absl::InternalError("a GPU's programs have no packed weights");
  }
  // It is a list's last command, and Issue puts it after the conclusion.
  static absl::Status Do(const Update& /*update*/, Lane /*lane*/) { return absl::OkStatus(); }

  template <typename Collective>
  absl::Status Do(const Collective& collective, Lane lane) {
    DDP_ASSIGN_OR_RETURN(NcclGroup* const nccl, gpu_.Nccl());
    return nccl->Enqueue(collective, gpu_.memory(), lane.stream);
  }

  Gpu& gpu_;
  Profiler* profiler_;
  Profile laps_;
  const CommandList& list_;
  const Update* update_;
  UpdateMemory& update_memory_;
  Surroundings surroundings_;
  std::map<int, Lane> lanes_;
  std::map<int, Event> finished_;
  std::map<int, const Command*> last_run_;
  Event handover_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Executable>> RecordExecutable(Gpu& gpu, const CommandList& list,
                                                             Profiler* profiler) {
  auto executable =
      std::make_unique<CudaExecutable>(gpu, *static_cast<const CudaFeed*>(list.feed), profiler);
  Issuer issuer(gpu, list, executable->update_memory, profiler);
  DDP_RETURN_IF_ERROR(issuer.Prepare());
  DDP_RETURN_IF_ERROR(issuer.WarmUp());

  // Thread-local, because NCCL's own threads go on making calls.
  DDP_CUDA(cudaStreamBeginCapture(gpu.main_stream(), cudaStreamCaptureModeThreadLocal));
  const absl::Status issued = issuer.Issue(Issuer::Part::kAll);
  Owned<cudaGraph_t, cudaGraphDestroy> graph;
  const cudaError_t captured = cudaStreamEndCapture(gpu.main_stream(), Into(graph));
  DDP_RETURN_IF_ERROR(issued);
  DDP_RETURN_IF_ERROR(ToStatus(captured, "cudaStreamEndCapture"));

  executable->laps = issuer.laps();
  Gpu::GraphExec& instance = gpu.graphs()[executable.get()];
  DDP_CUDA(cudaGraphInstantiate(Into(instance), graph.get(), 0));
  // Otherwise its first launch would do this, perhaps behind a transfer.
  DDP_CUDA(cudaGraphUpload(instance.get(), gpu.main_stream()));
  DDP_RETURN_IF_ERROR(gpu.AwaitIdle());
  return executable;
}

}  // namespace ddp::engine::cuda
