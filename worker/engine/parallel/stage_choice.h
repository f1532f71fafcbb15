#pragma once

#include "worker/engine/graph/stages.h"
#include "worker/engine/workload/workload.h"

namespace ddp::engine {

// How many stages the job's `stages` asks for, or 0 if it leaves that open.
int StagesAskedFor(const v1::JobSpec& spec);

// The stage that owns each parameter: by the job's patterns, or else balanced. With fewer `stages`
// than patterns, neighbours share one. `stages` becomes the number in use. Throws InputError.
WeightStages ChooseStages(const Workload& workload, int64_t micro_batch, bool by_memory,
                          int& stages);

}  // namespace ddp::engine
