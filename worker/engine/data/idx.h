#pragma once

#include "worker/engine/data/array.h"

namespace ddp::engine {

// IDX is the format of MNIST.
bool IsIdx(absl::string_view content);
Array ReadIdx(const std::string& name, const Pages& content);

}  // namespace ddp::engine
