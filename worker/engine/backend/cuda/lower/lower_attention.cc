// Fused attention and its gradient.

#include "worker/engine/backend/cuda/libraries/attention.h"
#include "worker/engine/backend/cuda/lower/node_lowering.h"

namespace ddp::engine::cuda {

absl::Status NodeLowering::Attention() {
  CudnnAttention attention;
  ValueId workspace = kNoValue;
  if (planners_.has_gpu()) {
    DDP_ASSIGN_OR_RETURN(attention,
                         CudnnAttention::Plan(planners_.cudnn, AttentionProblem::Of(node_)));
    workspace = Workspace(attention.workspace_bytes());
  }

  const bool forward = node_.op == Op::kAttention;
  const size_t operands = forward ? 3 : 5;
  std::vector<ValueId> reads;
  for (size_t i = 0; i < operands; ++i) reads.push_back(Operand(in_[i]));
  // The gradients may all lie in the first output.
  std::vector<ValueId> writes;
  for (size_t i = 0; i < node_.targets.size(); ++i)
    writes.push_back(out_[i] == kNoValue ? writes[0] : Staging(out_[i]));
  std::vector<ValueId> tensors = reads;
  tensors.insert(tensors.end(), writes.begin(), writes.end());
  if (node_.views.size() > operands) reads.push_back(tensors.emplace_back(Operand(in_.back())));
  const ValueId seed = node_.attention.keep < 1 ? Workspace(4 * sizeof(uint64_t)) : kNoValue;
  if (seed != kNoValue) {
    Kernel({}, {seed},
           [seed, stream = static_cast<uint32_t>(node_.attention.random_stream)](const Frame& f) {
             return WriteSeed{f.surroundings.step, f.at<uint64_t>(seed), f.command.micro_batch,
                              stream};
           });
  }
  reads.push_back(seed);
  const ValueId statistics = forward ? out_.back() : in_[operands];
  (forward ? writes : reads).push_back(statistics);
  writes.push_back(workspace);
  program_.AddCall(reads, writes, [=](const Frame& f) {
    std::vector<void*> pointers;
    pointers.reserve(tensors.size());
    for (const ValueId id : tensors) pointers.push_back(f.at(id));
    return attention.Run(f.lane.cudnn, pointers, f.at(statistics), f.at<uint64_t>(seed),
                         f.at(workspace));
  });
  for (size_t i = 0; i < node_.targets.size(); ++i) {
    if (out_[i] != kNoValue) FinishInto(out_[i], writes[i]);
  }
  return absl::OkStatus();
}

}  // namespace ddp::engine::cuda
