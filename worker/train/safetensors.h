#pragma once

#include <span>
#include <string>
#include <vector>

#include "worker/graph/model.h"

namespace ddp {

// The content of a .safetensors file with these parameters, under their own names.
std::string ToSafetensors(const std::vector<Parameter>& parameters, std::span<const float> weights);

}  // namespace ddp
