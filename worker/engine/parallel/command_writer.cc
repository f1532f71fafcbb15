#include "worker/engine/parallel/command_writer.h"

namespace ddp::engine {

int CommandWriter::Append(int stream, Command::Work work, const std::vector<Partial>& inputs) {
  Command command = {.stream = stream, .work = std::move(work)};
  for (const Partial& input : inputs) {
    if (list_.commands[input.command].stream != stream) command.after.push_back(input.command);
  }
  list_.commands.push_back(std::move(command));
  return static_cast<int>(list_.commands.size()) - 1;
}

CommandWriter::Partial CommandWriter::Add(Partial left, Partial right, Range bucket, int stream) {
  const FloatPtr out = left.sums + bucket.first;
  return {left.sums, Append(stream, AddVectors{out, out, right.sums + bucket.first, bucket.size()},
                            {left, right})};
}

RunProgram CommandWriter::RunFor(int64_t micro_batch) const {
  const Range samples = recipe_.split.SamplesOf(micro_batch);
  return {.program = recipe_.programs.at(samples.size()),
          .first_sample = samples.first - recipe_.split.SamplesOf(recipe_.own_share()).first,
          .micro_batch = static_cast<uint32_t>(micro_batch),
          .weights = recipe_.weights};
}

Address CommandWriter::AllocateWorkspace() {
  int64_t bytes = 0;
  for (const auto& [size, program] : recipe_.programs)
    bytes = std::max(bytes, program->workspace_bytes());
  return Allocate<std::byte>(bytes);
}

FloatPtr CommandWriter::TakeSums(int stream) {
  std::vector<FloatPtr>& spare = spare_sums_[stream];
  if (spare.empty()) return Allocate<float>(recipe_.sums_size());
  const FloatPtr sums = spare.back();
  spare.pop_back();
  return sums;
}

}  // namespace ddp::engine
