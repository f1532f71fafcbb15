#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace ddp::engine {

// `ddpctl inspect`. `sizes` are one sample's, for the inputs whose shape the file leaves open.
absl::Status Inspect(const std::string& path, const std::vector<std::string>& sizes, bool json,
                     std::ostream& out);

}  // namespace ddp::engine
