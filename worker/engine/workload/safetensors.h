#pragma once

#include <span>
#include <string>
#include <vector>

#include "worker/engine/data/source.h"
#include "worker/engine/graph/parameter.h"

namespace ddp::engine {

// The content of a .safetensors file with these parameters, under all of their names. The
// buffers are as they stand after `steps` steps.
std::string ToSafetensors(const std::vector<Parameter>& parameters, std::span<const float> weights,
                          const Schema& schema, const std::vector<Buffer>& buffers = {},
                          int64_t steps = 0);

// What a file gave a model.
struct LoadedWeights {
  Schema schema;  // Empty unless ddpctl wrote the file.
  std::vector<std::string>
      missing;  // The parameters that it lacks, and all that it has in another shape.
  std::map<size_t, std::string> buffers;  // The bytes of those that it changes.
};

// Names may differ by a prefix, as those of a model and of a wrapper around it do.
absl::StatusOr<LoadedWeights> LoadSafetensors(const Pages& file,
                                              const std::vector<Parameter>& parameters,
                                              const std::vector<Buffer>& buffers,
                                              std::span<float> weights);

}  // namespace ddp::engine
