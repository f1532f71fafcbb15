#pragma once

#include "worker/engine/parallel/command_writer.h"

namespace ddp::engine {

// A stage's part in a pipeline: after a few forward passes, one forward and one backward in turn.
// Returns the sums that the stage is left with.
CommandWriter::Roots WritePipelineStage(CommandWriter& writer, const Pipeline& pipeline);

}  // namespace ddp::engine
