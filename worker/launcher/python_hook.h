#pragma once

#include "common/os/files.h"

namespace ddp {

// A folder that, first on PYTHONPATH, makes every Python import ddpctl._startup as it starts.
absl::StatusOr<ScratchFolder> WritePythonHook();

}  // namespace ddp
