#pragma once

#include "ddp/v1/stored.pb.h"
#include "worker/engine/onnx/model.h"
#include "worker/engine/workload/safetensors.h"

namespace ddp::engine {

// Gives the model the values in a safetensors file or in one of the engine's checkpoints.
absl::StatusOr<LoadedWeights> LoadWeights(const std::string& path, Model& model);

bool IsCheckpoint(const std::string& path);
// The shard files that belong to it, if it is a checkpoint with any.
std::vector<std::string> FilesBesideWeights(const std::string& path);

// Copies what the shards of the checkpoint at `path` have of `state`. Throws InputError.
void ReadShards(const std::string& path, const v1::CheckpointHeader& manifest,
                std::span<std::byte> state);

}  // namespace ddp::engine
