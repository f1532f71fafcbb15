#include "worker/engine/parallel/pipeline_schedule.h"

namespace ddp::engine {

// An exchange waits for the neighbour. What goes to and comes from one neighbour at the same point
// must share an exchange, or each would wait for the other.
CommandWriter::Roots WritePipelineStage(CommandWriter& writer, const Pipeline& pipeline) {
  constexpr int kStream = CommandWriter::kMainStream;
  const StepRecipe& recipe = writer.recipe();
  const Range share = recipe.own_share();
  const int64_t lead = pipeline.trains ? std::min<int64_t>(pipeline.later_stages, share.size()) : 0;
  int64_t ports_size = 0;
  for (const auto& [size, ports] : pipeline.ports) ports_size = std::max(ports_size, ports->size);
  // The next micro-batch arrives while the oldest one's gradients leave, so it needs one more.
  std::vector<Address> workspaces(std::min(lead + 1, share.size()));
  std::vector<FloatPtr> port_blocks(std::min(lead + 2, share.size()));
  for (Address& address : workspaces) address = writer.AllocateWorkspace();
  for (FloatPtr& block : port_blocks) block = writer.Allocate<float>(ports_size);

  std::map<int64_t, RunProgram> runs;
  for (int64_t number = share.first; number < share.end; ++number) {
    RunProgram& run = runs[number] = writer.RunFor(number);
    run.workspace = workspaces[number % std::ssize(workspaces)];
    run.ports = port_blocks[number % std::ssize(port_blocks)];
  }
  const auto ports_of = [&](int64_t number) {
    return pipeline.ports.at(recipe.split.SamplesOf(number).size());
  };
  const auto transfers = [&](int64_t number, std::vector<Range> Ports::*side, int peer) {
    std::vector<Transfer> list;
    if (!share.contains(number)) return list;
    for (const Range port : ports_of(number)->*side)
      list.push_back(TransferOf(peer, runs[number].ports + port.first, port.size()));
    return list;
  };
  const auto exchange = [&](Exchange both) {
    if (!both.sends.empty() || !both.receives.empty()) writer.Append(kStream, std::move(both));
  };

  CommandWriter::Fold fold(recipe.split.micro_batches());
  exchange({.receives = transfers(share.first, &Ports::forward_in, pipeline.previous)});
  for (int64_t ahead = share.first; ahead < share.end + lead; ++ahead) {
    const int64_t behind = ahead - lead;
    int command = -1;
    if (share.contains(ahead)) {
      if (ports_of(ahead)->forward_writes_sums) runs[ahead].sums = writer.TakeSums(kStream);
      runs[ahead].direction = Direction::kForward;
      command = writer.Append(kStream, runs[ahead]);
    }
    exchange({transfers(ahead, &Ports::forward_out, pipeline.next),
              transfers(behind, &Ports::backward_in, pipeline.next)});
    if (share.contains(behind)) {
      if (!ports_of(behind)->forward_writes_sums) runs[behind].sums = writer.TakeSums(kStream);
      runs[behind].direction = Direction::kBackward;
      if (pipeline.trains) command = writer.Append(kStream, runs[behind]);
    }
    exchange({transfers(behind, &Ports::backward_out, pipeline.previous),
              transfers(ahead + 1, &Ports::forward_in, pipeline.previous)});
    if (!share.contains(behind)) continue;
    fold.Push({{behind, behind + 1}, {runs[behind].sums, command}},
              [&](CommandWriter::Partial left, CommandWriter::Partial right) {
                writer.ReleaseSums(kStream, right.sums);
                return writer.Add(left, right, recipe.buckets[0], kStream);
              });
  }
  return fold.roots();
}

}  // namespace ddp::engine
