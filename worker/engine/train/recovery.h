#pragma once

#include "worker/engine/train/engine_state.h"

// How the engine's ranks get ready to train, in the first generation and in each later one. Every
// rank must make these calls.

namespace ddp::engine {

// Connects the ranks and their devices, lays the model out on them, and brings every rank up to the
// newest state. Rank 0 then takes the output over.
absl::Status Recover(const Workload& workload, Device& device, StepExecutor& executor,
                     EngineState& state, runtime::ElasticSession& session);

// It fails on all ranks if cuDNN chose differently on two of them.
absl::Status CompareEngines(const Workload& workload, const Device& device,
                            runtime::ElasticSession& session);

}  // namespace ddp::engine
