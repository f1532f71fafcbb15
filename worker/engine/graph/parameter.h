#pragma once

#include <span>
#include <string>
#include <vector>

#include "common/base/range.h"
#include "worker/engine/graph/strided.h"

namespace ddp::engine {

// A weight or a running statistic, and its place in the flat weight vector.
struct Parameter {
  Range range() const { return {offset, offset + Volume(shape)}; }
  Strided layout() const;
  std::vector<std::string> Names() const;
  // Its values in the order of `shape`, however they lie in `weights`.
  std::vector<float> Read(std::span<const float> weights) const;
  void Write(std::span<const float> values, std::span<float> weights) const;
  // Whether a shell-style pattern fits one of its names, or a module that holds it.
  bool Matches(const std::string& pattern) const;

  std::string name;
  std::vector<std::string> aliases;  // Of a tied weight.
  Shape shape;
  int64_t offset = 0;
  bool statistic = false;
  bool frozen = false;
  bool channels_last = false;  // Stored as the kernels of a wide convolution want it.
};

// A tensor of the state_dict that the graph takes as a constant, or not at all.
struct Buffer {
  std::vector<std::string> names;
  Shape shape;
  std::string dtype;  // As safetensors names it.
  std::string bytes;
  int64_t per_step = 0;  // What a step adds to a BatchNorm's num_batches_tracked.
};

// Hashes names, shapes and values, in the order of the names.
std::string WeightsDigest(const std::vector<Parameter>& parameters, std::span<const float> weights);

}  // namespace ddp::engine
