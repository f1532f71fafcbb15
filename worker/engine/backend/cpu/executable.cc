#include "worker/engine/backend/cpu/executable.h"

#include <cstring>
#include <numeric>

#include "common/base/stopwatch.h"
#include "worker/engine/backend/cpu/kernels/moves.h"
#include "worker/engine/backend/cpu/kernels/update.h"
#include "worker/engine/backend/cpu/program.h"
#include "worker/engine/backend/cpu/timed.h"
#include "worker/runtime/comm/whereabouts.h"

namespace ddp::engine::cpu {
namespace {

const char* NameOf(const Command::Work& work) {
  if (const auto* run = std::get_if<RunProgram>(&work)) {
    return run->direction == Direction::kBoth      ? "micro-batch"
           : run->direction == Direction::kForward ? "forward"
                                                   : "backward";
  }
  if (std::holds_alternative<PackWeights>(work)) return "pack weights";
  if (std::holds_alternative<Exchange>(work)) return "exchange";
  return std::holds_alternative<AddVectors>(work) ? "add" : "gradient norm";
}

// Runs a list to its end within Launch, each stream on its own thread.
class CpuExecutable : public Executable {
 public:
  CpuExecutable(Machine& machine, CommandList list, int threads)
      : machine_(machine), list_(std::move(list)), streams_(threads) {
    for (size_t i = 0; i < list_.commands.size(); ++i) {
      Stream& stream = streams_[list_.commands[i].stream];
      stream.commands.push_back(static_cast<int>(i));
      if (const auto* run = std::get_if<RunProgram>(&list_.commands[i].work))
        stream.runs.push_back(run);
    }
    // Another rank's rows mean nothing in a table that is filled for each batch.
    if (list_.allows_takeovers && list_.communicator != nullptr && !table().changes)
      takeovers_ = static_cast<CpuCommunicator*>(list_.communicator)->takeovers();
  }

  absl::Status Launch(std::span<const int64_t> rows, const StepValues& values) override {
    const Stopwatch watch;
    rows_ = rows;
    values_ = values;
    for (Stream& stream : streams_) stream.finished = -1;
    if (takeovers_ != nullptr) takeovers_->BeginStep();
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
      machine_.times.samples_taken_over += std::exchange(stream.times.samples_taken_over, 0);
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
    std::vector<const RunProgram*> runs;
    bool offers = false;     // Its last run, to other threads.
    double run_seconds = 0;  // Of its latest.
    std::vector<int64_t> siblings;
    absl::Status status;
    DeviceTimes times;
    std::vector<Activity> activities;
    Profile costs;
  };

  const Table& table() const { return static_cast<const CpuFeed*>(list_.feed)->table; }
  int NumberOf(const Stream& stream) const { return static_cast<int>(&stream - streams_.data()); }

  static const CpuProgram& ProgramOf(const RunProgram& run) {
    return *static_cast<const CpuProgram*>(run.program);
  }
  std::span<const int64_t> RowsOf(const RunProgram& run) const {
    return rows_.subspan(run.first_sample, ProgramOf(run).samples);
  }

  Profile* ProfileOf(Stream& stream) const {
    return machine_.profile != nullptr ? &stream.costs : nullptr;
  }

  double Now() const { return machine_.timeline ? WallClock() : 0; }

  void Note(Stream& stream, const Activity& activity) const {
    if (machine_.timeline) stream.activities.emplace_back(activity).end = WallClock();
  }

  void RunStream(Stream& stream) {
    if (takeovers_ != nullptr && stream.runs.size() > 1) {
      const RunProgram& last = *stream.runs.back();
      stream.offers =
          takeovers_->Offer(NumberOf(stream), last.micro_batch, RowsOf(last), last.bucket.size());
    }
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
      if (takeovers_ != nullptr && !stream.runs.empty() &&
          std::get_if<RunProgram>(&command.work) == stream.runs.back())
        HelpOthers(stream);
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

  void Compute(const RunProgram& run, const Takeovers::Task& task, Siblings siblings,
               Stream& stream) {
    const Stopwatch watch;
    ProgramOf(run).Run({.weights = machine_.At(run.weights),
                        .packed = run.packed ? machine_.At(run.packed->As<float>()) : nullptr,
                        .workspace = machine_.At(run.workspace.As<float>()),
                        .ports = machine_.At(run.ports),
                        .sums = task.sums,
                        .siblings = siblings,
                        .direction = run.direction,
                        .table = &table(),
                        .samples = task.rows,
                        .key = values_.key.With(task.micro_batch),
                        .load_seconds = &stream.times.load,
                        .profile = ProfileOf(stream)});
    stream.run_seconds = watch.Seconds();
  }

  void HelpOthers(Stream& stream) {
    const RunProgram& own = *stream.runs[0];  // Only a batch's last micro-batch can be short.
    const auto compute = [&](const Takeovers::Task& task) {
      const runtime::Doing doing("a micro-batch that it took over");
      const double start = Now();
      Compute(own, task, {}, stream);
      stream.times.samples_taken_over += std::ssize(task.rows);
      Note(stream, {"taken over", NumberOf(stream), start});
    };
    while (takeovers_->Help(ProgramOf(own).samples, stream.run_seconds, compute))
      runtime::NoteProgress();
  }

  // Null unless another thread has computed them.
  const float* SumsFromOthers(const RunProgram& run, Stream& stream) {
    const int64_t ahead = stream.runs.back()->micro_batch - run.micro_batch;
    if (ahead > 0) {
      takeovers_->Forecast(NumberOf(stream), ahead, stream.run_seconds);
      return nullptr;
    }
    const Stopwatch watch;
    const float* sums = takeovers_->Withdraw(NumberOf(stream));
    stream.times.wait += watch.Seconds();
    if (sums != nullptr) stream.times.samples_taken_over -= ProgramOf(run).samples;
    return sums;
  }

  absl::Status Do(const RunProgram& run, Stream& stream) {
    stream.siblings.clear();
    for (const FloatPtr sibling : run.siblings) stream.siblings.push_back(sibling - run.sums);
    float* own = machine_.At(run.sums);
    if (const float* given = stream.offers ? SumsFromOthers(run, stream) : nullptr) {
      AddToSiblings(given, run.bucket.size(), own, stream.siblings);
    } else {
      Compute(run, {run.micro_batch, RowsOf(run), own}, stream.siblings, stream);
    }
    return absl::OkStatus();
  }

  absl::Status Do(const PackWeights& pack, Stream& stream) {
    Timed(ProfileOf(stream), "pack weights", 0,
          [&] { static_cast<const CpuProgram*>(pack.program)->Pack(pack, machine_.base()); });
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
  Takeovers* takeovers_ = nullptr;
  std::span<const int64_t> rows_;
  StepValues values_ = {};
  std::vector<float> squares_;
};

}  // namespace

std::unique_ptr<Executable> RecordExecutable(Machine& machine, const CommandList& list,
                                             int threads) {
  return std::make_unique<CpuExecutable>(machine, list, threads);
}

}  // namespace ddp::engine::cpu
