#pragma once

#include <string>

#include "common/base/status.h"

namespace ddp {

// A new path for a Unix socket, in a folder that only this user can enter. It also removes the
// sockets that killed processes left there.
absl::StatusOr<std::string> PrivateSocketPath();

}  // namespace ddp
