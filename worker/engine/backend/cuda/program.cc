#include "worker/engine/backend/cuda/program.h"

namespace ddp::engine::cuda {

absl::Status CudaProgram::Enqueue(const RunProgram& command, const Surroundings& surroundings,
                                  Lane lane,
                                  const std::function<absl::Status(int64_t)>& after) const {
  const Frame frame = {lane, surroundings, static_cast<float*>(constants.get()), command,
                       graph.values};
  const int64_t middle = graph.first_backward_node.value_or(0);
  const Range nodes = command.direction == Direction::kBoth ? graph.NodesFor(command.bucket)
                      : command.direction == Direction::kForward
                          ? Range{0, middle}
                          : Range{middle, std::ssize(graph.nodes)};
  for (int64_t node = nodes.first; node < nodes.end; ++node) {
    for (const Call& call : calls[node]) DDP_RETURN_IF_ERROR(call(frame));
    if (!calls[node].empty()) DDP_RETURN_IF_ERROR(after(node));
  }
  return absl::OkStatus();
}

}  // namespace ddp::engine::cuda
