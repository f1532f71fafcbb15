#pragma once

#include <map>
#include <set>
#include <vector>

#include "worker/engine/graph/graph.h"

// Cuts a finished graph into the stages of a pipeline. Its nodes stay as they are, so no bit
// changes.

namespace ddp::engine {

// A stage for each weight, by its offset.
using WeightStages = std::map<int64_t, int>;

// Where the values that cross a stage's borders lie among its ports. One that only passes through
// is on both sides.
struct Ports {
  std::vector<Range> forward_in, forward_out, backward_in, backward_out;
  int64_t size = 0;
  bool forward_writes_sums = false;
};

class StagedGraph {
 public:
  // A forward node goes to the first stage that has its inputs, and its gradient's nodes go with
  // it. A weight's stage is the earliest that may read it, and the one where its gradient ends up.
  StagedGraph(Graph graph, const WeightStages& weights);

  // For each weight in use, the stages that read it.
  std::map<int64_t, std::set<int>> Readers() const;
  int stats_stage() const;

  // `places` gives the stage's own offset for each weight that it holds. Its sums are laid out like
  // the first `trained_size` floats of those.
  std::pair<Graph, Ports> Cut(int stage, const std::map<int64_t, int64_t>& places,
                              int64_t trained_size) const;

 private:
  bool IsStats(const Value& value) const;
  void BringGradientsHome(const WeightStages& weights);
  // The stages from the first to the last that touch each value.
  std::vector<Range> Reaches() const;

  Graph graph_;
  std::vector<int> stages_;   // By node. Each stage loads samples for itself.
  std::vector<int> writers_;  // The node of each value, or -1.
};

// The weights of a training graph in at most `stages` runs, as even as can be in their work, or in
// their memory if `by_memory`.
WeightStages BalanceStages(const Graph& graph, int stages, bool by_memory);

}  // namespace ddp::engine
