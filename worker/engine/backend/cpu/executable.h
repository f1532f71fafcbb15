#pragma once

#include "common/os/pages.h"
#include "worker/engine/backend/cpu/kernels/vector_unit.h"
#include "worker/engine/backend/cpu/takeovers.h"
#include "worker/engine/backend/cpu/thread_team.h"
#include "worker/engine/backend/device.h"

namespace ddp::engine::cpu {

struct CpuFeed : Feed {
  explicit CpuFeed(const Table& samples) : table(samples) {}
  const Table& table;
};

// A CPU's memory is the host's, so its transfers are the process group's.
class CpuCommunicator : public Communicator {
 public:
  explicit CpuCommunicator(runtime::ProcessGroup& group) : group_(group), takeovers_(group) {}

  std::string Describe() const override { return group_.Describe(); }

  // Null if no other rank is on this host.
  Takeovers* takeovers() { return group_.BoardOf(group_.rank()).empty() ? nullptr : &takeovers_; }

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
  Takeovers takeovers_;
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

std::unique_ptr<Executable> RecordExecutable(Machine& machine, const CommandList& list,
                                             int threads);

}  // namespace ddp::engine::cpu
