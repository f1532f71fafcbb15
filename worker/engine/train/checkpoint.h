#pragma once

#include "worker/engine/train/training_state.h"
#include "worker/engine/workload/workload.h"
#include "worker/runtime/checkpoint/checkpoint_manager.h"

// The content of the engine's checkpoints. Without the values, it is also what a rank hands to one
// that is behind.

namespace ddp::engine {

// Calls visit(floats) for each tensor's weights, and then for each of the optimizer's vectors
// that `values` holds.
template <typename Floats, typename Visit>
void ForEachTensor(const Model& model, std::span<Floats> values, const Visit& visit) {
  for (size_t start = 0; start < values.size();
       start += start == 0 ? model.weights().size() : model.trained_size()) {
    for (const Parameter& parameter : model.parameters()) {
      if (start == 0 || !parameter.frozen)
        visit(values.subspan(start + parameter.offset, Volume(parameter.shape)));
    }
  }
}

// It copies no values, and keeps `state` alive.
runtime::SavedState EncodeState(const Workload& workload,
                                std::shared_ptr<const TrainingState> state,
                                const std::string& fingerprint);

// DataLoss if it is malformed.
absl::StatusOr<TrainingState> DecodeState(const Workload& workload,
                                          const runtime::SavedState& saved,
                                          const std::string& fingerprint, bool has_values);

// Adds to what EncodeState gave where each tensor lies among the bytes that shard files have.
void DescribeLayout(const Model& model, v1::CheckpointHeader& manifest);

runtime::CheckpointRanking RankCheckpoints(const Workload& workload,
                                           std::shared_ptr<const TrainingState> state);

// A checkpoint's weights and optimizer's vectors, from its shards too.
absl::StatusOr<std::vector<float>> ReadStoredValues(const Workload& workload,
                                                    const std::string& path);

}  // namespace ddp::engine
