#include <limits>

#include "worker/engine/graph/stages.h"

namespace ddp::engine {
namespace {

// A node that is the first to read some weights, with all that follows it until the next.
struct Layer {
  std::vector<int64_t> weights;
  double work = 0;
  double memory = 0;
};

// In multiply-adds. Moving a float costs about as much as this many.
constexpr double kWorkOfAFloat = 10;
// A weight comes with its gradient, the optimizer's vectors and the sum's partial results.
constexpr double kCopiesOfAWeight = 6;

std::vector<Layer> LayersOf(const Graph& graph) {
  std::vector<Layer> layers(1);
  std::set<int64_t> seen;
  std::map<ValueId, size_t> layer_of;
  for (const Node& node : graph.nodes) {
    Layer fresh;
    double floats = 0;
    for (const ValueId id : node.inputs) {
      if (id == kNoValue) continue;
      const Value& value = graph.values[id];
      floats += static_cast<double>(value.size);
      if (value.storage != Storage::kWeights || !seen.insert(value.offset).second) continue;
      fresh.weights.push_back(value.offset);
      fresh.memory += kCopiesOfAWeight * static_cast<double>(value.size);
    }
    if (!fresh.weights.empty() && !layers.back().weights.empty()) layers.emplace_back();
    layers.back().weights.insert(layers.back().weights.end(), fresh.weights.begin(),
                                 fresh.weights.end());
    layers.back().memory += fresh.memory;
    const size_t at = layer_of.contains(node.origin) ? layer_of[node.origin] : layers.size() - 1;
    for (const ValueId id : node.outputs) {
      if (id == kNoValue) continue;
      layer_of[id] = at;
      const auto size = static_cast<double>(graph.values[id].size);
      floats += graph.values[id].storage == Storage::kSums ? 3 * size : size;  // It is added, too.
      if (node.origin == kNoValue) layers[at].memory += size;
    }
    layers[at].work += static_cast<double>(MultiplyAdds(node)) + kWorkOfAFloat * floats;
  }
  return layers;
}

}  // namespace

WeightStages BalanceStages(const Graph& graph, int stages, bool by_memory) {
  const std::vector<Layer> layers = LayersOf(graph);
  const int count = static_cast<int>(layers.size());
  stages = std::min(stages, count);
  std::vector<double> before = {0};
  for (const Layer& layer : layers)
    before.push_back(before.back() + (by_memory ? layer.memory : layer.work));

  // heaviest[end] is the least that the heaviest run can weigh, among the layers before `end`.
  std::vector<double> heaviest = before;
  std::vector<std::vector<int>> starts(stages, std::vector<int>(count + 1));
  for (int stage = 1; stage < stages; ++stage) {
    std::vector<double> next(count + 1, std::numeric_limits<double>::infinity());
    for (int end = stage + 1; end <= count; ++end) {
      for (int start = end - 1; start >= stage && before[end] - before[start] < next[end];
           --start) {
        const double weight = std::max(heaviest[start], before[end] - before[start]);
        if (weight < next[end]) next[end] = weight, starts[stage][end] = start;
      }
    }
    heaviest = std::move(next);
  }
  WeightStages result;
  for (int stage = stages - 1, end = count; stage >= 0; end = starts[stage--][end]) {
    for (int layer = starts[stage][end]; layer < end; ++layer) {
      for (const int64_t offset : layers[layer].weights) result[offset] = stage;
    }
  }
  return result;
}

}  // namespace ddp::engine
