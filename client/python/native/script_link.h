#pragma once

#include "worker/runtime/comm/all_reduce.h"
#include "worker/runtime/elastic/daemon_link.h"

namespace ddp {

using namespace runtime;  // NOLINT

// A PyTorch script's line to its launcher, and to the other ranks. Its threads run until the
// process ends, so it is never destroyed.
class ScriptLink {
 public:
  static absl::StatusOr<ScriptLink*> Connect(const std::string& name);

  const v1::Prepare& job() const { return job_; }
  void Report(const v1::TrainerEvent& event) { daemon_.Report(event); }

  // Leaves the generation, and waits for the next assignment or a stop.
  const v1::TrainerCommand& NextOrder();
  // Whether there is another order.
  bool over() const { return order_.over.stop_requested(); }

  // Connects to the assignment's other ranks, and returns how.
  absl::StatusOr<std::string> Join();

  Party PartyOf(std::vector<int> ranks);
  // How many values each rank should add up at a time.
  int64_t chunk() const;

 private:
  explicit ScriptLink(UniqueFd socket) : daemon_(std::move(socket)) {}

  DaemonLink daemon_;
  v1::Prepare job_;
  DaemonLink::Order order_;
  std::unique_ptr<HostProcessGroup> group_;
};

}  // namespace ddp
