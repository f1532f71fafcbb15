#include "worker/engine/backend/cpu/cpu_device.h"

#include <cstdlib>

#include "common/base/text.h"
#include "worker/engine/backend/cpu/executable.h"
#include "worker/engine/backend/cpu/lower.h"
#include "worker/engine/backend/numerics.h"

namespace ddp::engine {
namespace cpu {
namespace {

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
                .adds_to_siblings = true,
                .stays_float32 = StaysFloat32,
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

  void Discard(Address first) override { machine_.memory.ZeroFrom(first.bytes); }

  absl::Status WriteBytes(Address to, std::span<const std::byte> bytes) override {
    std::copy_n(bytes.data(), bytes.size(), machine_.At(to));  // GCC 12's ranges go byte by byte.
    return absl::OkStatus();
  }

  absl::Status ReadBytes(Address from, std::span<std::byte> bytes) override {
    std::copy_n(machine_.At(from), bytes.size(), bytes.begin());
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Executable>> Record(const CommandList& list) override {
    return RecordExecutable(machine_, list, traits_.streams);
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
