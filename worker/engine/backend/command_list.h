#pragma once

#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "worker/engine/backend/update_rule.h"
#include "worker/engine/graph/graph.h"

namespace ddp::engine {

class Feed;
class Program;

// A place in a device's memory, in floats from its start. Scripts hold no pointers into it, so
// their need for memory is known before any is taken.
using Address = int64_t;

// Of the graph of a pipeline's stage.
enum class Direction { kBoth, kForward, kBackward };

// A part of one micro-batch: the launch's samples from `first_sample` on.
struct RunProgram {
  const Program* program = nullptr;
  Range part;  // Of the sums, which it completes. All, unless the device overlaps transfers.
  int64_t first_sample = 0;
  uint32_t piece = 0;  // Its number in the whole batch, which keys its random numbers.
  Address weights = 0;
  Address sums = 0;
  Address workspace = 0;
  Address ports = 0;
  Direction direction = Direction::kBoth;

  Address Base(Storage storage) const {
    if (storage == Storage::kPorts) return ports;
    return storage == Storage::kWeights ? weights : storage == Storage::kSums ? sums : workspace;
  }
};

// `out` may be `left` or `right`.
struct AddVectors {
  Address out = 0;
  Address left = 0;
  Address right = 0;
  int64_t count = 0;
};

struct Transfer {
  int peer = 0;
  Address data = 0;
  int64_t count = 0;
};

// Transfers that proceed together. Those between two ranks match in order and size.
struct Exchange {
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
};

// The library's own sum over all ranks, in place and in an order of its choice.
struct AllReduce {
  Address data = 0;
  int64_t count = 0;
  bool contributes = true;  // Otherwise this rank's data counts as zeros.
};

using Chunks = std::shared_ptr<const std::vector<UpdateChunk>>;

// The gradient's sum of squares in each chunk, for a norm that several ranks share.
struct SquareSums {
  Address sums = 0;
  Address squares = 0;
  Chunks chunks;
};

// The optimizer's step. It is a script's last command, and waits for all of its streams.
struct Update {
  Address weights = 0;
  Address first_moment = 0;  // SGD's velocity.
  Address second_moment = 0;
  Address sums = 0;
  UpdateRule rule = {};
  Chunks chunks;
  // The addresses of all chunks' squares, if this rank updates only some.
  Range squares;
};

struct Command {
  using Work = std::variant<RunProgram, AddVectors, Exchange, AllReduce, SquareSums, Update>;

  // A stream runs its commands in order: it is a thread on a CPU, a CUDA stream on a GPU.
  int stream = 0;
  // Earlier commands of other streams that must finish first.
  std::vector<int> after;
  Work work;
};

// Everything that one rank does for one batch. It is built once and replayed each step.
struct CommandList {
  const Feed* feed = nullptr;
  std::vector<Command> commands;
  Address sums = 0;   // Where the whole batch's sums end up,
  Address stats = 0;  // and its BatchStats among them.
  Address end = 0;    // The memory that it needs.
};

}  // namespace ddp::engine
