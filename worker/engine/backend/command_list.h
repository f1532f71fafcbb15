#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "worker/engine/backend/device_ptr.h"
#include "worker/engine/backend/update_rule.h"
#include "worker/engine/graph/graph.h"

namespace ddp::engine {

class Communicator;
class Feed;
class Program;

// Of the graph of a pipeline's stage.
enum class Direction { kBoth, kForward, kBackward };

// A part of one micro-batch: the launch's samples from `first_sample` on.
struct RunProgram {
  const Program* program = nullptr;
  Range
      bucket;  // The part of the sums that it completes. All, unless the device overlaps transfers.
  int64_t first_sample = 0;
  uint32_t micro_batch = 0;  // Its number in the whole batch, which keys its random numbers.
  FloatPtr weights;
  FloatPtr sums;
  Address workspace;
  FloatPtr ports;
  Direction direction = Direction::kBoth;
  std::optional<Address> packed;  // By PackWeights.
  // Sums to its left in the tree, the nearest relative first. If there are any, its own are added
  // to each in turn, the total replaces the last, and `sums` is only scratch.
  std::vector<FloatPtr> siblings;

  // What the offsets of a graph's values count from.
  FloatPtr Base(Storage storage) const {
    if (storage == Storage::kPorts) return ports;
    if (storage == Storage::kWeights) return weights;
    return storage == Storage::kSums ? sums : workspace.As<float>();
  }
};

// One of the parts of copying a program's weights into the form that its kernels read, for all of
// a step's micro-batches.
struct PackWeights {
  const Program* program = nullptr;
  FloatPtr weights;
  Address packed;
  int part = 0;
  int parts = 1;
};

// `out` may be `left` or `right`.
struct AddVectors {
  FloatPtr out;
  FloatPtr left;
  FloatPtr right;
  int64_t count = 0;
};

struct Transfer {
  int peer = 0;
  Address data;
  int64_t bytes = 0;
};

template <typename T>
Transfer TransferOf(int peer, DevicePtr<T> values, int64_t count) {
  return {peer, values.address(), count * values.kSize};
}

// Transfers that proceed together. Those between two ranks match in order and size.
struct Exchange {
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
};

// The library's own sum over all ranks, in place and in an order of its choice.
struct AllReduce {
  FloatPtr data;
  int64_t count = 0;
  bool contributes = true;  // Otherwise this rank's data counts as zeros.
};

using Chunks = std::shared_ptr<const std::vector<UpdateChunk>>;

// The gradient's sum of squares in each chunk, for a norm that several ranks share.
struct SquareSums {
  FloatPtr sums;
  FloatPtr squares;
  Chunks chunks;
};

// The optimizer's step. It is a list's last command, and waits for all of its streams.
struct Update {
  FloatPtr weights;
  FloatPtr first_moment;  // SGD's velocity.
  FloatPtr second_moment;
  FloatPtr sums;
  UpdateRule rule = {};
  Chunks chunks;
  // All chunks' squares, if this rank updates only some.
  FloatPtr squares;
  int64_t square_count = 0;
};

struct Command {
  using Work =
      std::variant<RunProgram, PackWeights, AddVectors, Exchange, AllReduce, SquareSums, Update>;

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
  Communicator* communicator = nullptr;  // For its transfers, if it has any.
  FloatPtr sums;                         // Where the whole batch's sums end up,
  FloatPtr stats;                        // and its BatchStats among them.
  Address end;                           // The memory that it needs.
  // All ranks launch it together, with the same weights, so one may compute another's micro-batch.
  bool allows_takeovers = false;
};

}  // namespace ddp::engine
