#pragma once

#include "worker/engine/data/memo.h"
#include "worker/engine/data/source.h"

namespace ddp::engine {

// For what depends on all of these files, and on what they are read for.
Memo MemoFor(const v1::DataFiles& files, const Request& request);

// For a reader that parses its files: each of its arrays has a memory to itself.
Source RecallSource(const Memo& memo, const std::function<Source()>& read);

}  // namespace ddp::engine
