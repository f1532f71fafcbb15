#pragma once

#include "worker/engine/data/array.h"

// Samples that lie in several files.
namespace ddp::engine {

struct Shards {
  std::vector<Array> arrays;
  Shape ends;  // Of each one's rows among all.
};

// One after another, without a copy. Refuses arrays whose samples differ in shape or meaning.
Array Joined(std::vector<Array> shards);

}  // namespace ddp::engine
