#include "worker/engine/graph/stages.h"

#include <functional>

#include "common/base/text.h"
#include "worker/engine/graph/memory_plan.h"
#include "worker/engine/graph/tensor.h"

namespace ddp::engine {
namespace {

bool IsBackward(const Node& node) { return node.origin != kNoValue; }

void Include(std::vector<Range>& ranges, Range more) {
  if (!ranges.empty() && ranges.back().end == more.first) {
    ranges.back().end = more.end;
  } else {
    ranges.push_back(more);
  }
}

}  // namespace

StagedGraph::StagedGraph(Graph graph, const WeightStages& weights)
    : graph_(std::move(graph)), writers_(graph_.values.size(), -1) {
  int last = 0;
  for (const auto& [offset, stage] : weights) last = std::max(last, stage);
  for (const Node& node : graph_.nodes) {
    const bool backward = IsBackward(node);
    int stage = !backward ? 0 : writers_[node.origin] < 0 ? last : stages_[writers_[node.origin]];
    for (const ValueId id : node.inputs) {
      if (id == kNoValue) continue;
      const int writer = writers_[id];
      if (backward) {
        // Gradients flow only toward the first stage.
        if (writer >= 0 && IsBackward(graph_.nodes[writer]))
          stage = std::min(stage, stages_[writer]);
      } else if (writer >= 0) {
        stage = std::max(stage, stages_[writer]);
      } else if (graph_.values[id].storage == Storage::kWeights) {
        stage = std::max(stage, weights.at(graph_.values[id].offset));
      }
    }
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) writers_[id] = static_cast<int>(stages_.size());
    }
    stages_.push_back(stage);
  }
  BringGradientsHome(weights);
}

bool StagedGraph::IsStats(const Value& value) const {
  return value.storage == Storage::kSums && value.offset + value.size == graph_.sums_size;
}

void StagedGraph::BringGradientsHome(const WeightStages& weights) {
  for (ValueId id = 0, count = static_cast<ValueId>(writers_.size()); id < count; ++id) {
    const Value value = graph_.values[id];
    if (value.storage != Storage::kSums || IsStats(value) || writers_[id] < 0) continue;
    const int home = weights.at(value.offset);
    if (stages_[writers_[id]] == home) continue;
    graph_.values[id] = {value.size};
    graph_.origin = id;
    FusedExpr copy;
    copy.results = {copy.Input(0)};
    const Tensor moved =
        Map(graph_, copy, {{graph_, id, Strided::Contiguous({value.size})}}, {value.size})[0];
    graph_.values[moved.value] = value;
    writers_.push_back(static_cast<int>(stages_.size()));
    stages_.push_back(home);
  }
}

std::map<int64_t, std::set<int>> StagedGraph::Readers() const {
  std::map<int64_t, std::set<int>> readers;
  for (size_t index = 0; index < stages_.size(); ++index) {
    for (const ValueId id : graph_.nodes[index].inputs) {
      if (id != kNoValue && graph_.values[id].storage == Storage::kWeights)
        readers[graph_.values[id].offset].insert(stages_[index]);
    }
  }
  return readers;
}

int StagedGraph::stats_stage() const {
  const auto stats = std::find_if(graph_.values.begin(), graph_.values.end(),
                                  [&](const Value& value) { return IsStats(value); });
  return stages_[writers_[stats - graph_.values.begin()]];
}

std::vector<Range> StagedGraph::Reaches() const {
  std::vector<Lifetime> reaches(graph_.values.size());
  for (size_t index = 0; index < stages_.size(); ++index) {
    const Node& node = graph_.nodes[index];
    for (const auto* ids : {&node.inputs, &node.outputs}) {
      for (const ValueId id : *ids) {
        if (id != kNoValue) reaches[id].Include({stages_[index], stages_[index] + 1});
      }
    }
  }
  std::vector<Range> ranges(reaches.size());
  std::transform(reaches.begin(), reaches.end(), ranges.begin(), std::mem_fn(&Lifetime::calls));
  return ranges;
}

std::pair<Graph, Ports> StagedGraph::Cut(int stage, const std::map<int64_t, int64_t>& places,
                                         int64_t trained_size) const {
  Graph cut = {.samples = graph_.samples,
               .precision = graph_.precision,
               .values = graph_.values,
               .constants = graph_.constants,
               .sums_size = trained_size + kStatsSize};
  Ports ports;
  const std::vector<Range> reaches = Reaches();
  for (size_t id = 0; id < cut.values.size(); ++id) {
    Value& value = cut.values[id];
    const Range reach = reaches[id];
    if (!reach.contains(stage)) continue;
    if (IsStats(value)) {
      value.offset = trained_size;
    } else if (value.storage == Storage::kWeights || value.storage == Storage::kSums) {
      if (places.contains(value.offset)) value.offset = places.at(value.offset);
    }
    if (writers_[id] < 0 || graph_.nodes[writers_[id]].op == Op::kLoad || reach.size() == 1)
      continue;
    const int source = stages_[writers_[id]];
    Require(value.storage == Storage::kWorkspace &&
                (!IsBackward(graph_.nodes[writers_[id]]) || reach.end == source + 1),
            "stages: the model cannot be cut beside node ", Quoted(graph_.nodes[writers_[id]].name),
            ". Choose other stages.");
    value = {value.size, Storage::kPorts, ports.size, value.narrow};
    const Range port = {ports.size, ports.size + RoundUp(value.size, kAlignment)};
    ports.size = port.end;
    if (stage > source) Include(ports.forward_in, port);
    if (stage >= source && stage + 1 < reach.end) Include(ports.forward_out, port);
    if (stage < source) Include(ports.backward_in, port);
    if (stage <= source && stage > reach.first) Include(ports.backward_out, port);
  }

  std::set<ValueId> read;
  for (size_t index = 0; index < stages_.size(); ++index) {
    if (stages_[index] == stage)
      read.insert(graph_.nodes[index].inputs.begin(), graph_.nodes[index].inputs.end());
  }
  for (const bool backward : {false, true}) {
    cut.first_backward_node = std::ssize(cut.nodes);
    for (size_t index = 0; index < stages_.size(); ++index) {
      const Node& node = graph_.nodes[index];
      const bool belongs =
          node.op == Op::kLoad ? read.contains(node.outputs[0]) : stages_[index] == stage;
      if (!belongs || IsBackward(node) != backward) continue;
      cut.nodes.push_back(node);
      for (const ValueId id : node.outputs)
        ports.forward_writes_sums |=
            !backward && id != kNoValue && cut.values[id].storage == Storage::kSums;
    }
  }
  return {std::move(cut), ports};
}

}  // namespace ddp::engine
