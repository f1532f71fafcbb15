#include "worker/cuda/program.h"

#include "worker/graph/memory_plan.h"

namespace ddp::cuda {

ValueId CudaProgram::AddScratch(size_t node, int64_t bytes) {
  if (bytes == 0) return kNoValue;
  const ValueId id = graph_.AddValue({DivideUp(bytes, sizeof(float))});
  scratch_nodes_.emplace_back(id, node);
  return id;
}

void CudaProgram::PlanWorkspace() {
  std::vector<Lifetime> lifetimes(graph_.values.size());
  const auto use = [&](ValueId id, int64_t node) {
    if (id == kNoValue || graph_.values[id].storage != Storage::kWorkspace) return;
    lifetimes[id].floats = graph_.values[id].size;
    lifetimes[id].Include({node, node + 1});
  };
  for (int64_t node = 0; node < std::ssize(graph_.nodes); ++node) {
    for (const ValueId id : graph_.nodes[node].inputs) use(id, node);
    for (const ValueId id : graph_.nodes[node].outputs) use(id, node);
  }
  for (const auto& [id, node] : scratch_nodes_) use(id, node);

  const MemoryPlan plan = PlanMemory(lifetimes);
  for (size_t id = 0; id < lifetimes.size(); ++id) graph_.values[id].offset += plan.offsets[id];
  workspace_floats_ = plan.floats;
}

absl::Status CudaProgram::Enqueue(const RunProgram& command, const Surroundings& surroundings,
                                  Lane lane) const {
  const Frame frame = {lane, surroundings, static_cast<float*>(constants_.get()), command,
                       graph_.values};
  const int64_t middle = graph_.first_backward_node.value_or(0);
  const Range nodes = command.direction == Direction::kBoth ? graph_.NodesFor(command.part)
                      : command.direction == Direction::kForward
                          ? Range{0, middle}
                          : Range{middle, std::ssize(graph_.nodes)};
  for (int64_t node = nodes.first; node < nodes.end; ++node) {
    for (const Call& call : calls_[node]) DDP_RETURN_IF_ERROR(call(frame));
  }
  return absl::OkStatus();
}

}  // namespace ddp::cuda
