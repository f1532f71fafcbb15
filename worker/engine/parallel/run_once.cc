#include "worker/engine/parallel/run_once.h"

#include "worker/engine/data/loader.h"
#include "worker/engine/parallel/step_builder.h"

namespace ddp::engine {

std::vector<float> RunOnce(Device& device, const Graph& graph, std::span<const float> weights,
                           const Table& table, std::span<const int64_t> rows) {
  const auto feed = Must(device.OpenFeed(table, graph.samples));
  const auto program = Must(device.Compile(graph));
  const CommandList list = BuildStep({.split = {graph.samples, graph.samples},
                                      .shares = {{0, 1}},
                                      .feed = feed.get(),
                                      .programs = {{graph.samples, program.get()}},
                                      .buckets = {{0, graph.sums_size}},
                                      .scratch = (FloatPtr() + std::ssize(weights)).address()});
  Must(device.Reserve(list.end));
  if (!weights.empty()) Must(device.Write(FloatPtr(), weights));
  const auto executable = Must(device.Record(list));
  Must(executable->Launch(rows, {}));
  Must(device.Collect());
  std::vector<float> sums(graph.sums_size);
  Must(device.Read(list.sums, sums));
  return sums;
}

std::vector<float> RunOnce(Device& device, const Graph& graph, std::span<const float> weights,
                           const Dataset& data, const Shape& samples) {
  const std::unique_ptr<Loader> loader = Must(Loader::Open(data, std::ssize(samples), 1));
  return RunOnce(device, graph, weights, loader->table(), Must(loader->Take({samples})));
}

}  // namespace ddp::engine
