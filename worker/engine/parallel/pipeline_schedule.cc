// A stage's part in a pipeline: after a few forward passes, one forward and one backward in turn.

#include "worker/engine/parallel/command_list_builder.h"

namespace ddp::engine {

// An exchange waits for the neighbour. What goes to and comes from one neighbour at the same point
// must share an exchange, or each would wait for the other.
CommandListBuilder::Roots CommandListBuilder::ComputeAsStage() {
  const Pipeline& pipeline = *recipe_.pipeline;
  const Range share = ShareOf(recipe_.rank);
  const int64_t lead = pipeline.trains ? std::min<int64_t>(pipeline.later_stages, share.size()) : 0;
  int64_t ports_size = 0;
  for (const auto& [size, ports] : pipeline.ports) ports_size = std::max(ports_size, ports->size);
  // The next micro-batch arrives while the oldest one's gradients leave, so it needs one more.
  std::vector<Address> workspaces(std::min(lead + 1, share.size()));
  std::vector<Address> port_blocks(std::min(lead + 2, share.size()));
  for (Address& address : workspaces) address = Allocate(LargestWorkspace());
  for (Address& address : port_blocks) address = Allocate(ports_size);

  std::map<int64_t, RunProgram> runs;
  for (int64_t piece = share.first; piece < share.end; ++piece) {
    RunProgram& run = runs[piece] = RunFor(piece);
    run.workspace = workspaces[piece % std::ssize(workspaces)];
    run.ports = port_blocks[piece % std::ssize(port_blocks)];
  }
  const auto ports_of = [&](int64_t piece) {
    return pipeline.ports.at(recipe_.split.SamplesOf(piece).size());
  };
  const auto transfers = [&](int64_t piece, std::vector<Range> Ports::*side, int peer) {
    std::vector<Transfer> list;
    if (!share.contains(piece)) return list;
    for (const Range port : ports_of(piece)->*side)
      list.push_back({peer, runs[piece].ports + port.first, port.size()});
    return list;
  };
  const auto exchange = [&](Exchange both) {
    if (!both.sends.empty() || !both.receives.empty()) Append(kMainStream, std::move(both), {});
  };

  Fold fold(leaves_);
  exchange({.receives = transfers(share.first, &Ports::forward_in, pipeline.previous)});
  for (int64_t ahead = share.first; ahead < share.end + lead; ++ahead) {
    const int64_t behind = ahead - lead;
    int command = -1;
    if (share.contains(ahead)) {
      if (ports_of(ahead)->forward_writes_sums) runs[ahead].sums = TakeSums();
      runs[ahead].direction = Direction::kForward;
      command = Append(kMainStream, runs[ahead], {});
    }
    exchange({transfers(ahead, &Ports::forward_out, pipeline.next),
              transfers(behind, &Ports::backward_in, pipeline.next)});
    if (share.contains(behind)) {
      if (!ports_of(behind)->forward_writes_sums) runs[behind].sums = TakeSums();
      runs[behind].direction = Direction::kBackward;
      if (pipeline.trains) command = Append(kMainStream, runs[behind], {});
    }
    exchange({transfers(behind, &Ports::backward_out, pipeline.previous),
              transfers(ahead + 1, &Ports::forward_in, pipeline.previous)});
    if (!share.contains(behind)) continue;
    fold.Push({{behind, behind + 1}, {runs[behind].sums, command}},
              [&](Partial left, Partial right) {
                spare_sums_.push_back(right.address);
                return Add(left, right, recipe_.buckets[0], kMainStream);
              });
  }
  return fold.roots();
}

}  // namespace ddp::engine
