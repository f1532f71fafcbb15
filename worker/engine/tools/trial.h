#pragma once

#include <string>

#include "common/base/status.h"

namespace ddp::engine {

// The engine's half of ddpctl.export's check: one step on the CPU, with kFixedDraw for every random
// number. client/python/ddpctl/_engine_trial.py lists the files that it reads and writes in
// `folder`.
absl::Status RunTrial(const std::string& model_path, const std::string& folder);

}  // namespace ddp::engine
