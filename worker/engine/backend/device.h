#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "common/base/status.h"
#include "worker/engine/backend/command_list.h"
#include "worker/engine/data/table.h"
#include "worker/engine/graph/graph.h"
#include "worker/runtime/comm/process_group.h"

namespace ddp::engine {

// A Graph as one device's kernel calls. It has no state, so several streams may run it at once.
class Program {
 public:
  virtual ~Program() = default;
  virtual int64_t workspace_bytes() const = 0;
  // What PackWeights needs. Programs also run without it.
  virtual int64_t packed_bytes() const { return 0; }
};

// A Table where a device can read it.
class Feed {
 public:
  virtual ~Feed() = default;
};

// A CommandList made ready to replay.
class Executable {
 public:
  virtual ~Executable() = default;

  // Queues one run on these rows of the list's feed. Runs happen in launch order.
  virtual absl::Status Launch(std::span<const int64_t> rows, const StepValues& values) = 0;
};

// The links between the devices of one generation's ranks. Destroying it aborts what is in flight,
// and the executables that were recorded with it cannot be launched again. Memory keeps its
// content.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // How data travels, for people.
  virtual std::string Describe() const = 0;
};

struct DeviceTraits {
  FusedAttention FusedAttentionIn(Precision precision) const {
    const bool lacks = fused_attention == FusedAttention::kCudnn && precision != Precision::kBf16;
    return lacks ? FusedAttention::kNone : fused_attention;
  }

  std::string kind;
  std::string description;
  std::string fingerprint;
  // How many micro-batches can run side by side.
  int streams = 1;
  // How many launches may await Collect.
  int queue_depth = 1;
  // How many floats a rank sums at a time, so that they stay in its cache. 0 is all.
  int64_t sum_window = 0;
  // Whether it can run a program in stages, and move one stage's sums during the next.
  bool overlaps_transfers = false;
  bool has_all_reduce = false;
  bool has_checksums = false;
  bool adds_to_siblings = false;     // See RunProgram.
  bool has_tf32 = false;             // Otherwise it computes that in float32.
  NodeTest stays_float32 = nullptr;  // See Graph.
  FusedAttention fused_attention = FusedAttention::kNone;
};

// Where a device's time has gone, in seconds.
struct DeviceTimes {
  double compute = 0;
  double load = 0;  // Gathering samples.
  double wait = 0;  // For other ranks, with the transfers.
  int64_t sent_bytes = 0;
  int64_t samples_taken_over = 0;  // From other ranks, less those that they took from this one.
};

// Something that a stream did. Times are seconds since 1970.
struct Activity {
  const char* name = "";
  int stream = 0;
  double start = 0;
  double end = 0;
};

using Timeline = std::function<void(const Activity&)>;

struct KernelCost {
  int64_t calls = 0;
  double seconds = 0;
  double flops = 0;
};

// By the kernel's name.
using Profile = std::map<std::string, KernelCost>;

struct Checksum {
  uint64_t value = 0;
  bool all_finite = true;
};

// A back end: kernels and memory. The host never sees its memory,
// and never waits for it except in Read and Collect. One thread uses a Device, and what it
// creates must not outlive it.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceTraits& traits() const = 0;

  // Every rank must call it. A device has one communicator at a time, which `group` must outlive.
  virtual absl::StatusOr<std::unique_ptr<Communicator>> Connect(runtime::ProcessGroup& group) = 0;

  virtual absl::StatusOr<std::unique_ptr<Program>> Compile(const Graph& graph) = 0;

  // The library's engine for each problem in the programs so far. Two devices give the same bits
  // only if they agree on the problems that they share.
  virtual std::map<std::string, std::string> Engines() const { return {}; }

  // `table` must outlive the feed. A launch names at most `max_rows` of its rows, and has read
  // them when it returns.
  virtual absl::StatusOr<std::unique_ptr<Feed>> OpenFeed(const Table& table, int64_t max_rows) = 0;

  // The most that Reserve could take now.
  virtual absl::StatusOr<int64_t> FreeBytes() = 0;

  // Makes the addresses below `end` valid and zero. Earlier executables become invalid.
  virtual absl::Status Reserve(Address end) = 0;

  // Says that what lies from here on is no longer needed, so the host may have its memory back.
  virtual void Discard(Address /*first*/) {}

  // Both act after every earlier launch, and return when they are done.
  virtual absl::Status WriteBytes(Address to, std::span<const std::byte> bytes) = 0;
  virtual absl::Status ReadBytes(Address from, std::span<std::byte> bytes) = 0;

  template <typename T>
  absl::Status Write(DevicePtr<T> to, std::span<const std::type_identity_t<T>> values) {
    return WriteBytes(to.address(), std::as_bytes(values));
  }
  template <typename T>
  absl::Status Read(DevicePtr<T> from, std::span<std::type_identity_t<T>> values) {
    return ReadBytes(from.address(), std::as_writable_bytes(values));
  }

  // Without copying the values to the host. Only if the traits say so.
  virtual absl::StatusOr<Checksum> ChecksumOf(FloatPtr /*values*/, int64_t /*count*/) {
    return absl::UnimplementedError("this device takes no checksums");
  }

  virtual absl::StatusOr<std::unique_ptr<Executable>> Record(const CommandList& list) = 0;

  // Waits for the oldest launch that was not yet collected, and returns its batch's statistics.
  // A launch that fails has changed no weight, and neither has any later one.
  virtual absl::StatusOr<BatchStats> Collect() = 0;

  // Of the launches collected since the previous call.
  virtual DeviceTimes TakeTimes() = 0;

  // From now on, tells `timeline` of each launch's commands, if the device can time them.
  virtual void Trace(const Timeline& /*timeline*/) {}

  // The lists that are recorded from now on can be profiled, which may slow them.
  virtual absl::Status EnableProfile() { return absl::OkStatus(); }
  // Adds the launches' kernels to `profile` until it is given null.
  virtual void ProfileInto(Profile* /*profile*/) {}
};

}  // namespace ddp::engine
