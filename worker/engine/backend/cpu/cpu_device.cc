#include "worker/engine/backend/cpu/cpu_device.h"

#include <cstdlib>
#include <cstring>
#include <numeric>

#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "common/os/pages.h"
#include "worker/engine/backend/cpu/kernels/moves.h"
#include "worker/engine/backend/cpu/kernels/update.h"
#include "worker/engine/backend/cpu/kernels/vector_unit.h"
#include "worker/engine/backend/cpu/lower.h"
#include "worker/engine/backend/cpu/thread_team.h"
#include "worker/engine/backend/cpu/timed.h"
#include "worker/engine/backend/numerics.h"
#include "worker/runtime/comm/whereabouts.h"

namespace ddp::engine {
namespace cpu {
namespace {

struct CpuFeed : Feed {
  explicit CpuFeed(const Table& samples) : table(samples) {}
  const Table& table;
};

// A CPU's memory is the host's, so its transfers are the process group's.
class CpuCommunicator : public Communicator {
 public:
  explicit CpuCommunicator(runtime::ProcessGroup& group) : group_(group) {}

  std::string Describe() const override { return group_.Describe(); }

  absl::Status Run(const Exchange& exchange, void* memory) {
    Locate(exchange.sends, memory, sends_);
    Locate(exchange.receives, memory, receives_);
    return group_.Exchange(sends_, receives_);
  }

 private:
  static void Locate(const std::vector<Transfer>& transfers, void* memory,
                     std::vector<runtime::PeerBuffer>& located) {
    located.clear();
    for (const auto& [peer, data, bytes] : transfers)
      located.push_back({peer, {data.In(memory), static_cast<size_t>(bytes)}});
  }

  runtime::ProcessGroup& group_;
  // Kept between calls so that a step allocates nothing.
  std::vector<runtime::PeerBuffer> sends_;
  std::vector<runtime::PeerBuffer> receives_;
};

// What executables share with their device.
struct Machine {
  explicit Machine(int threads) : team(threads, FlushDenormals) {}

  std::byte* base() const { return memory.as<std::byte>(); }
  template <typename T>
  T* At(DevicePtr<T> place) const {
    return place.In(base());
  }

  ThreadTeam team;
  Pages memory;
  BatchStats stats;
  Timeline timeline;
  Profile* profile = nullptr;
  DeviceTimes times;
};

const char* NameOf(const Command::Work& work) {
  if (const auto* run = std::get_if<RunProgram>(&work)) {
    return run->direction == Direction::kBoth      ? "micro-batch"
           : run->direction == Direction::kForward ? "forward"
                                                   : "backward";
  }
  if (std::holds_alternative<Exchange>(work)) return "exchange";
  return std::holds_alternative<AddVectors>(work) ? "add" : "gradient norm";
}

// Runs a list to its end within Launch, each stream on its own thread.
class CpuExecutable : public Executable {
 public:
  CpuExecutable(Machine& machine, CommandList list, int threads)
      : machine_(machine), list_(std::move(list)), streams_(threads) {
    for (size_t i = 0; i < list_.commands.size(); ++i) {
      streams_[list_.commands[i].stream].commands.push_back(static_cast<int>(i));
    }
  }

  absl::Status Launch(std::span<const int64_t> rows, const StepValues& values) override {
    const Stopwatch watch;
    rows_ = rows;
    values_ = values;
    for (Stream& stream : streams_) stream.finished = -1;
    const runtime::Doing doing("running its commands", -1, runtime::Doing::kWaitForThreads);
    machine_.team.Run([this](int member) { RunStream(streams_[member]); });
    for (const Stream& stream : streams_) DDP_RETURN_IF_ERROR(stream.status);
    std::memcpy(static_cast<void*>(&machine_.stats), machine_.At(list_.stats), sizeof(BatchStats));
    if (const auto* update = std::get_if<Update>(&list_.commands.back().work)) {
      const double start = Now();
      Apply(*update);
      Note(streams_[0], {"update", 0, start});
    }
    for (Stream& stream : streams_) {
      for (const Activity& activity : stream.activities) machine_.timeline(activity);
      stream.activities.clear();
      for (const auto& [name, cost] : std::exchange(stream.costs, {})) {
        KernelCost& all = (*machine_.profile)[name];
        all = {all.calls + cost.calls, all.seconds + cost.seconds, all.flops + cost.flops};
      }
    }
    // The first thread has the most micro-batches, and makes the transfers.
    const DeviceTimes times = std::exchange(streams_[0].times, {});
    machine_.times.load += times.load;
    machine_.times.wait += times.wait;
    machine_.times.compute += watch.Seconds() - times.load - times.wait;
    return absl::OkStatus();
  }

 private:
  struct Stream {
    runtime::Doorbell doorbell;
    std::atomic<int> finished = -1;  // Its latest finished command.
    std::vector<int> commands;
    absl::Status status;
    DeviceTimes times;
    std::vector<Activity> activities;
    Profile costs;
  };

  Profile* ProfileOf(Stream& stream) const {
    return machine_.profile != nullptr ? &stream.costs : nullptr;
  }

  double Now() const { return machine_.timeline ? WallClock() : 0; }

  void Note(Stream& stream, const Activity& activity) const {
    if (machine_.timeline) stream.activities.emplace_back(activity).end = WallClock();
  }

  void RunStream(Stream& stream) {
    for (const int index : stream.commands) {
      const Command& command = list_.commands[index];
      for (const int earlier : command.after) {
        Stream& other = streams_[list_.commands[earlier].stream];
        other.doorbell.Await([&] { return other.finished >= earlier; });
      }
      // After an error the stream skips its work, but still releases those who wait for it.
      if (stream.status.ok()) {
        const runtime::Doing number("command", index);
        const runtime::Doing name(NameOf(command.work));
        const double start = Now();
        stream.status =
            std::visit([&](const auto& work) { return Do(work, stream); }, command.work);
        if (!std::holds_alternative<Update>(command.work))
          Note(stream, {NameOf(command.work), command.stream, start});
      }
      runtime::NoteProgress();
      stream.finished = index;
      stream.doorbell.Ring();
    }
  }

  // All threads share the chunks.
  void Apply(const Update& update) {
    const std::vector<UpdateChunk>& chunks = *update.chunks;
    const auto for_each_chunk = [&](const auto& visit) {
      machine_.team.Run([this, &visit](int member) {
        const runtime::Doing doing("update");
        const Range share = EvenShare({0, std::ssize(squares_)}, std::ssize(streams_), member);
        Timed(ProfileOf(streams_[member]), "update", 0, [&] {
          for (int64_t i = share.first; i < share.end; ++i) visit(i);
        });
      });
    };
    const float divisor = DivisorFor(machine_.stats.weight);
    squares_.resize(chunks.size());
    if (update.rule.largest_norm > 0 && update.square_count == 0) {
      for_each_chunk([&](int64_t i) {
        squares_[i] = SumOfSquares(machine_.At(update.sums), chunks[i], divisor);
      });
    }
    const std::span<const float> squares =
        update.square_count == 0 ? std::span(squares_)
                                 : std::span(machine_.At(update.squares), update.square_count);
    const float clip =
        ClipFactor(update.rule.largest_norm,
                   static_cast<float>(std::accumulate(squares.begin(), squares.end(), 0.0)));
    for_each_chunk([&](int64_t i) {
      UpdateWeights(update, chunks[i], values_, divisor, clip, machine_.base());
    });
  }

  absl::Status Do(const RunProgram& run, Stream& stream) {
    static_cast<const CpuProgram*>(run.program)
        ->Run(run, machine_.base(), static_cast<const CpuFeed*>(list_.feed)->table, rows_,
              values_.key, stream.times.load, ProfileOf(stream));
    return absl::OkStatus();
  }

  absl::Status Do(const AddVectors& add, Stream& stream) {
    Timed(ProfileOf(stream), "add to the tree", 0, [&] {
      Add(machine_.At(add.left), machine_.At(add.right), add.count, machine_.At(add.out));
    });
    return absl::OkStatus();
  }

  absl::Status Do(const SquareSums& work, Stream& /*stream*/) {
    BatchStats stats;
    std::memcpy(static_cast<void*>(&stats), machine_.At(list_.stats), sizeof stats);
    float* square = machine_.At(work.squares);
    for (const UpdateChunk& chunk : *work.chunks)
      *square++ = SumOfSquares(machine_.At(work.sums), chunk, DivisorFor(stats.weight));
    return absl::OkStatus();
  }

  absl::Status Do(const Exchange& exchange, Stream& stream) {
    const Stopwatch watch;
    absl::Status status;
    Timed(ProfileOf(stream), "exchange, with waiting", 0, [&] {
      status = static_cast<CpuCommunicator*>(list_.communicator)->Run(exchange, machine_.base());
    });
    for (const Transfer& send : exchange.sends) machine_.times.sent_bytes += send.bytes;
    stream.times.wait += watch.Seconds();
    return status;
  }

  static absl::Status Do(const AllReduce& /*reduce*/, Stream& /*stream*/) {
    return absl::InternalError("a step needs an all-reduce, which this device does not offer");
  }

  // Launch applies it once every stream has ended.
  static absl::Status Do(const Update& /*update*/, Stream& /*stream*/) { return absl::OkStatus(); }

  Machine& machine_;
  CommandList list_;
  std::vector<Stream> streams_;
  std::span<const int64_t> rows_;
  StepValues values_ = {};
  std::vector<float> squares_;
};

class CpuDevice : public Device {
 public:
  explicit CpuDevice(int threads)
      : machine_(threads),
        traits_{.kind = "cpu",
                .description =
                    absl::StrCat("CPU (", InstructionSet(), ", ", Count(threads, "thread"), ")"),
                .fingerprint = absl::StrCat("cpu, ", DDP_NUMERICS),
                .streams = threads,
                .sum_window = 64 * int64_t{1024},
                .fused_attention = FusedAttention::kAny} {}

  const DeviceTraits& traits() const override { return traits_; }

  absl::StatusOr<std::unique_ptr<Communicator>> Connect(runtime::ProcessGroup& group) override {
    return std::make_unique<CpuCommunicator>(group);
  }

  absl::StatusOr<std::unique_ptr<Program>> Compile(const Graph& graph) override {
    return Lower(graph);
  }

  absl::StatusOr<std::unique_ptr<Feed>> OpenFeed(const Table& table,
                                                 int64_t /*max_rows*/) override {
    return std::make_unique<CpuFeed>(table);
  }

  absl::StatusOr<int64_t> FreeBytes() override { return MemoryLimitBytes(); }

  absl::Status Reserve(Address end) override {
    DDP_ASSIGN_OR_RETURN(machine_.memory, Pages::Allocate(end.bytes));
    return absl::OkStatus();
  }

  absl::Status WriteBytes(Address to, std::span<const std::byte> bytes) override {
    std::copy_n(bytes.data(), bytes.size(), machine_.At(to));  // GCC 12's ranges go byte by byte.
    return absl::OkStatus();
  }

  absl::Status ReadBytes(Address from, std::span<std::byte> bytes) override {
    std::copy_n(machine_.At(from), bytes.size(), bytes.begin());
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Executable>> Record(const CommandList& list) override {
    return std::make_unique<CpuExecutable>(machine_, list, traits_.streams);
  }

  absl::StatusOr<BatchStats> Collect() override { return machine_.stats; }

  DeviceTimes TakeTimes() override { return std::exchange(machine_.times, {}); }

  void Trace(const Timeline& timeline) override { machine_.timeline = timeline; }

  void ProfileInto(Profile* profile) override { machine_.profile = profile; }

 private:
  Machine machine_;
  DeviceTraits traits_;
};

}  // namespace
}  // namespace cpu

absl::StatusOr<std::unique_ptr<Device>> OpenCpuDevice(int threads) {
  const char* chosen = std::getenv("DDP_CPU_ISA");
  if (chosen != nullptr && *chosen != '\0' && !cpu::UseInstructionSet(chosen)) {
    return BadInput("DDP_CPU_ISA is ", Quoted(chosen), ", which this processor lacks. Its best is ",
                    cpu::InstructionSet(), ".");
  }
  return std::make_unique<cpu::CpuDevice>(threads);
}

}  // namespace ddp::engine
