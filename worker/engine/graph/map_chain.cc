#include "worker/engine/graph/map_chain.h"

#include <algorithm>

namespace ddp::engine {
namespace {

class ChainReader {
 public:
  ChainReader(Graph& graph, const Uses& uses, Op op, const Shape& shape,
              std::vector<Tensor>& others)
      : graph_(graph), uses_(uses), op_(op), shape_(shape), others_(others) {}

  std::optional<MapChain> Read(const Node& end) {
    passed_.insert(&end);
    chain_.expr.results = {StepFor(end.inputs[0], Strided::Contiguous(shape_))};
    if (failed_ || chain_.start == nullptr || others_.size() >= kMaxFusedInputs ||
        chain_.expr.steps.size() > kMaxFusedSteps)
      return std::nullopt;
    for (const auto& [id, step] : steps_) {
      const bool shared = id == uses_.kept || !std::ranges::includes(passed_, uses_.readers[id]);
      if (shared && uses_.from_weights[id]) return std::nullopt;
    }
    if (chain_.start->outputs[0] == end.inputs[0]) chain_.expr = {};
    return chain_;
  }

 private:
  int StepFor(ValueId id, const Strided& view) {
    const Node* writer = uses_.writers[id];
    failed_ |= passed_.size() > kMaxFusedSteps;
    if (failed_) return 0;
    // Only a value of the same shape has the same index for its random numbers.
    if (writer == nullptr || !view.IsAllOf(graph_.values[id].size)) return OtherInput(id, view);
    if (const auto found = steps_.find(id); found != steps_.end()) return found->second;
    if (writer->op == op_ && chain_.start == nullptr) {
      chain_.start = writer;
      return steps_[id] = chain_.expr.Input(0);
    }
    // A mask that several layers read is computed once.
    const bool is_shared_mask = !uses_.from_weights[id] && uses_.readers[id].size() > 1;
    if (writer->op != Op::kMap || writer->outputs.size() != 1 || is_shared_mask)
      return OtherInput(id, view);
    passed_.insert(writer);
    std::vector<int> operands;
    operands.reserve(writer->inputs.size());
    for (size_t i = 0; i < writer->inputs.size(); ++i)
      operands.push_back(StepFor(writer->inputs[i], writer->views[i]));
    if (failed_) return 0;
    const int step = chain_.expr.Inline(writer->expr, operands)[writer->expr.results[0]];
    return steps_[id] = step;
  }

  int OtherInput(ValueId id, const Strided& view) {
    failed_ |= uses_.from_weights[id];
    const auto same = std::ranges::find_if(
        others_, [&](const Tensor& other) { return other.value == id && other.at == view; });
    const auto index = static_cast<int>(same - others_.begin());
    if (same == others_.end()) others_.emplace_back(graph_, id, view);
    return chain_.expr.Input(1 + index);
  }

  Graph& graph_;
  const Uses& uses_;
  const Op op_;
  const Shape& shape_;
  std::vector<Tensor>& others_;
  MapChain chain_;
  std::map<ValueId, int> steps_;
  std::set<const Node*> passed_;
  bool failed_ = false;
};

}  // namespace

Uses::Uses(const Graph& graph, const std::vector<Node>& nodes, ValueId result)
    : writers(graph.values.size()), readers(graph.values.size()), kept(result) {
  for (const Value& value : graph.values)
    from_weights.push_back(value.storage == Storage::kWeights);
  for (const Node& node : nodes) {
    bool weighted = false;
    for (const ValueId id : node.inputs) {
      if (id == kNoValue) continue;
      readers[id].insert(&node);
      weighted |= from_weights[id];
    }
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) from_weights[id] = weighted;
    }
    if (node.outputs[0] != kNoValue) writers[node.outputs[0]] = &node;
  }
}

std::optional<MapChain> FindMapChain(Graph& graph, const Uses& uses, Op op, const Node& end,
                                     const Shape& shape, std::vector<Tensor>& others) {
  return ChainReader(graph, uses, op, shape, others).Read(end);
}

bool KeepsZeros(const FusedExpr& expr) {
  std::vector<bool> zero;
  for (const FusedExpr::Step& step : expr.steps) {
    const auto& [a, b, c] = step.operands;
    zero.push_back((step.fn == Fn::kInput && step.tag == 0) ||
                   (step.fn == Fn::kConstant && step.constant == 0) ||
                   (step.fn == Fn::kMul && (zero[a] || zero[b])) ||
                   (step.fn == Fn::kDiv && zero[a]) ||
                   (step.fn == Fn::kWhere && zero[b] && zero[c]));
  }
  return expr.steps.empty() || zero[expr.results[0]];
}

}  // namespace ddp::engine
