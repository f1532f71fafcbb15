#pragma once

#include <span>
#include <string>
#include <vector>

#include "worker/engine/data/source.h"
#include "worker/engine/graph/parameter.h"

namespace ddp::engine {

// The content of a .safetensors file with these parameters, under all of their names.
std::string ToSafetensors(const std::vector<Parameter>& parameters, std::span<const float> weights,
                          const Schema& schema);

// What a file gave a model.
struct LoadedWeights {
  Schema schema;                     // Empty unless ddpctl wrote the file.
  std::vector<std::string> missing;  // The parameters that it lacks, or has in another shape.
};

// Names may differ by a prefix, as those of a model and of a wrapper around it do.
absl::StatusOr<LoadedWeights> LoadSafetensors(const std::string& path,
                                              const std::vector<Parameter>& parameters,
                                              std::span<float> weights);

}  // namespace ddp::engine
