// Finds attention among the products, maps and softmaxes that it was imported as. Each kMap still
// has one function.

#include <algorithm>
#include <set>

#include "worker/engine/graph/along_axes.h"
#include "worker/engine/graph/attention_terms.h"
#include "worker/engine/graph/map_chain.h"
#include "worker/engine/graph/mask.h"
#include "worker/engine/graph/passes.h"

namespace ddp::engine {
namespace {

// What cuDNN takes.
constexpr int64_t kRowAlignment = 8;
constexpr int64_t kLargestHead = 128;
constexpr int64_t kLargestGrid = 65535;  // Of samples, and of heads.

bool CudnnTakes(const Shape& queries, const Shape& keys, const Shape& values) {
  return keys == values && std::max(queries[0], queries[1]) <= kLargestGrid &&
         queries[3] % kRowAlignment == 0 && queries[3] <= kLargestHead;
}

bool HasAlignedRows(const Strided& view, int64_t alignment) {
  for (int64_t axis = 0; axis + 1 < view.rank(); ++axis) {
    if (view.shape[axis] > 1 && (view.strides[axis] <= 0 || view.strides[axis] % alignment != 0))
      return false;
  }
  return view.strides.back() == 1 && view.offset % alignment == 0;
}

// Three axes are one head.
Strided WithHeadAxis(Strided view) {
  if (view.rank() == 3) {
    view.shape.insert(view.shape.begin() + 1, 1);
    view.strides.insert(view.strides.begin() + 1, 0);
  }
  return view;
}

const FusedExpr::Step& ResultOf(const Node& map) { return map.expr.steps[map.expr.results[0]]; }

const FusedExpr::Step& OperandOf(const Node& map, int index) {
  return map.expr.steps[ResultOf(map).operands[index]];
}

bool IsMap(const Node* node, Fn fn) {
  return node != nullptr && node->op == Op::kMap && node->outputs.size() == 1 &&
         ResultOf(*node).fn == fn;
}

// If the node only copies its input, or multiplies it by a positive number.
std::optional<double> FactorOf(const Node* node) {
  if (IsMap(node, Fn::kInput)) return 1;
  const bool divides = IsMap(node, Fn::kDiv);
  if (!divides && !IsMap(node, Fn::kMul)) return std::nullopt;
  const int side = !divides && OperandOf(*node, 0).fn == Fn::kConstant ? 0 : 1;
  const FusedExpr::Step& number = OperandOf(*node, side);
  if (OperandOf(*node, 1 - side).fn != Fn::kInput || number.fn != Fn::kConstant ||
      !std::isnormal(number.constant) || number.constant < 0) {
    return std::nullopt;
  }
  return divides ? 1.0 / number.constant : number.constant;
}

class AttentionFuser {
 public:
  AttentionFuser(Graph& graph, ValueId result)
      : graph_(graph),
        nodes_(std::exchange(graph.nodes, {})),
        uses_(graph, nodes_, result),
        for_cudnn_(graph.fused_attention == FusedAttention::kCudnn),
        alignment_(for_cudnn_ ? kRowAlignment : 1) {}

  // Whether it found any. The nodes that fed them stay behind, unused.
  bool Run() {
    for (const Node& node : nodes_) {
      if (node.op == Op::kMatMul) Fuse(node);
      if (!replaced_.contains(&node)) graph_.nodes.push_back(node);
    }
    return !replaced_.empty();
  }

 private:
  // A walk from the second product back to the first.
  struct Walk {
    std::set<const Node*> passed;
    double scale = 1;
    bool causal = false;
    FusedExpr on_scores;
    FusedExpr on_shares;
    std::vector<Tensor> masks;
    ShareTerms dropout;
    std::optional<LevelBias> level;
  };

  // Null unless that input is read in order, and nothing else needs it.
  const Node* StepBack(const Node& node, size_t input, Walk& walk) const {
    const ValueId id = node.inputs[input];
    walk.passed.insert(&node);
    const bool needed_elsewhere =
        id == uses_.kept || !std::ranges::all_of(uses_.readers[id], [&](auto* each) {
          return walk.passed.contains(each);
        });
    return needed_elsewhere || !graph_.ReadsFlat(node, input) ? nullptr : uses_.writers[id];
  }

  // The exporters write where(isnan(p), 0, p) for rows that are hidden whole. Our masks have none.
  const Node* SkipNanGuard(const Node* node, Walk& walk) const {
    if (!IsMap(node, Fn::kWhere) || OperandOf(*node, 0).fn != Fn::kInput ||
        OperandOf(*node, 1).fn != Fn::kConstant || OperandOf(*node, 1).constant != 0 ||
        OperandOf(*node, 2).fn != Fn::kInput) {
      return node;
    }
    const int shares = OperandOf(*node, 2).tag;
    const Node* test = StepBack(*node, OperandOf(*node, 0).tag, walk);
    if (!IsMap(test, Fn::kNotEqual) || &OperandOf(*test, 0) != &OperandOf(*test, 1) ||
        test->inputs != std::vector{node->inputs[shares]} || !graph_.ReadsFlat(*test, 0)) {
      return nullptr;
    }
    walk.passed.insert(test);
    return StepBack(*node, shares, walk);
  }

  const Node* SkipScalesAndMasks(const Node* node, int64_t rows, int64_t columns,
                                 Walk& walk) const {
    while (node != nullptr && node->op == Op::kMap) {
      const auto found = std::ranges::find_if(node->inputs, [&](ValueId id) {
        return graph_.values[id].storage != Storage::kConstants;
      });
      if (found == node->inputs.end()) return nullptr;
      const int scores = static_cast<int>(found - node->inputs.begin());
      if (const std::optional<double> factor = FactorOf(node)) {
        walk.scale *= *factor;
      } else {
        const Mask mask = MaskOf(graph_, *node, scores, rows, columns, walk.scale);
        if (mask == Mask::kOther) return nullptr;
        walk.causal |= mask == Mask::kCausal;
      }
      node = StepBack(*node, scores, walk);
    }
    return node;
  }

  // The product of queries and keys, if only factors and a causal mask lie after it.
  const Node* FindPlainScores(const Node& softmax, const Shape& shape, Walk& walk) const {
    const ValueId id = softmax.inputs[0];
    if (uses_.readers[id].size() != 1 || id == uses_.kept) return nullptr;
    walk.passed.insert(&softmax);
    const Node* scores =
        SkipScalesAndMasks(uses_.writers[id], shape[shape.size() - 2], shape.back(), walk);
    return scores != nullptr && scores->op == Op::kMatMul ? scores : nullptr;
  }

  // The `op` node before `end`, with what lies between them in `expr`.
  const Node* FindThroughFormula(Op op, const Node& end, const Shape& shape, FusedExpr& expr,
                                 Walk& walk) const {
    const std::optional<MapChain> chain = FindMapChain(graph_, uses_, op, end, shape, walk.masks);
    if (!chain) return nullptr;
    expr = chain->expr;
    return chain->start;
  }

  // The product of queries and keys, if `mix` is that of their shares and the values.
  const Node* FindScores(const Node& mix, Walk& walk) const {
    const Shape& shape = mix.views[0].shape;
    if (shape.size() > 4 || mix.inputs[0] == mix.inputs[1] || !graph_.ReadsFlat(mix, 0))
      return nullptr;
    const auto is_over_keys = [&](const Node* node) {
      return node != nullptr && node->op == Op::kSoftmax && !node->logarithm &&
             node->slab.length == shape.back();
    };
    const Node* softmax = SkipNanGuard(StepBack(mix, 0, walk), walk);
    const Node* scores = is_over_keys(softmax) ? FindPlainScores(*softmax, shape, walk) : nullptr;
    if (scores == nullptr) {
      walk = {};
      softmax = FindThroughFormula(Op::kSoftmax, mix, shape, walk.on_shares, walk);
      if (!is_over_keys(softmax)) return nullptr;
      Walk plain = walk;
      scores = FindPlainScores(*softmax, shape, plain);
      if (scores != nullptr && (!plain.causal || KeepsZeros(walk.on_shares))) {
        walk = plain;
      } else {
        scores = FindThroughFormula(Op::kMatMul, *softmax, shape, walk.on_scores, walk);
      }
    }
    if (scores == nullptr) return nullptr;
    Shape written = scores->views[0].shape;
    written.back() = scores->views[1].shape.back();
    return written == shape ? scores : nullptr;
  }

  // Calls visit(tensor, factor) for each earlier tensor that `x` is a copy or a multiple of.
  template <typename Visit>
  void ForEachSource(Tensor x, bool through_factors, const Visit& visit) const {
    double factor = 1;
    for (const Node* writer = uses_.writers[x.value]; writer != nullptr;
         writer = uses_.writers[x.value]) {
      const std::optional<double> more = FactorOf(writer);
      if (!more || (!through_factors && *more != 1) || replaced_.contains(writer)) return;
      const std::optional<Strided> view = x.at.Through(writer->views[0]);
      if (!view) return;
      visit(x = {graph_, writer->inputs[0], *view}, factor *= *more);
    }
  }

  struct Source {
    Tensor tensor;
    double factor = 1;
  };

  // `x` from as far before its copies and factors as the kernels can read it.
  Source SourceOf(const Tensor& x, bool through_factors) const {
    Source source = {x};
    ForEachSource(x, through_factors, [&](const Tensor& earlier, double factor) {
      if (HasAlignedRows(earlier.at, alignment_)) source = {earlier, factor};
    });
    return source;
  }

  // The same from before each of its heads was repeated `group` times, if they were.
  std::optional<Source> GroupedSourceOf(const Tensor& x, bool through_factors,
                                        int64_t group) const {
    Shape shape = x.shape();
    shape[1] /= group;
    Shape grouped = shape;
    grouped.insert(grouped.begin() + 2, group);
    std::optional<Source> source;
    const auto consider = [&](const Tensor& earlier, double factor) {
      if (!earlier.at.Repeats(2)) return;
      const Tensor heads = Reshape(Slice(earlier, 2, 0, 1), shape);
      if (HasAlignedRows(heads.at, alignment_)) source = {heads, factor};
    };
    const Tensor split = Reshape(x, grouped);
    consider(split, 1);
    ForEachSource(split, through_factors, consider);
    return source;
  }

  std::pair<Source, Source> SourcesOf(const Tensor& keys, const Tensor& values) const {
    const int64_t heads = keys.shape()[1];
    for (int64_t group = heads; group > 1; --group) {
      if (heads % group != 0) continue;
      const std::optional<Source> k = GroupedSourceOf(keys, true, group);
      const std::optional<Source> v = GroupedSourceOf(values, false, group);
      if (k && v) return {*k, *v};
    }
    return {SourceOf(keys, true), SourceOf(values, false)};
  }

  // As known numbers if it is a constant, so that its bias is one too.
  Tensor MaskFor(const Tensor& mask, const Shape& shape) const {
    const Value& value = graph_.values[mask.value];
    if (value.storage != Storage::kConstants) return Reshape(mask, shape);
    const auto first = graph_.constants.begin() + value.offset;
    return Reshape(
        Tensor::Known({value.size}, {first, first + value.size}, Element::kFloat).Viewed(mask.at),
        shape);
  }

  // Turns the walk's formulas into dropout and a bias, if they amount to that.
  bool ConvertFormulas(Walk& walk, const Shape& shape) const {
    const std::optional<ShareTerms> dropout = TermsOfShares(std::exchange(walk.on_shares, {}));
    if (!dropout) return false;
    walk.dropout = *dropout;
    if (walk.on_scores.steps.empty()) return true;
    for (Tensor& mask : walk.masks) mask = MaskFor(mask, shape);
    const std::optional<ScoreTerms> terms =
        TermsOfScores(std::exchange(walk.on_scores, {}), std::exchange(walk.masks, {}));
    if (!terms) return false;
    walk.scale *= terms->scale;
    const Tensor distinct = WithoutRepeats(Broadcast(terms->bias, shape));
    walk.level.emplace(Broadcast(distinct, With(distinct.shape(), 3, shape[3])),
                       dropout->zeroes_nan);
    // PyTorch gives cuDNN such a bias too: aligned rows, which may repeat, for one head or for
    // each.
    Tensor rows = walk.level->bias;
    if (shape[3] % kRowAlignment != 0)
      rows = Pad(rows, 3, 0, RoundUp(shape[3], kRowAlignment) - shape[3]);
    const Tensor packed(graph_, Packed(graph_, rows), Strided::Contiguous(rows.shape()));
    walk.masks = {Broadcast(Slice(packed, 3, 0, shape[3]), With(shape, 1, rows.shape()[1]))};
    return true;
  }

  // Puts a multiplication between the node and its readers.
  void AddScaled(Node fused, const Tensor& factor) {
    const ValueId id = fused.outputs[0];
    const Strided view = fused.targets[0];
    const Tensor y(graph_, fused.outputs[0] = graph_.AddValue({view.size()}), view);
    graph_.nodes.push_back(std::move(fused));
    const Shape order = view.MemoryOrder();
    FusedExpr product;
    const int first = product.Input(0);
    product.results = {product.Add(Fn::kMul, first, product.Input(1))};
    const Tensor in_order = Transpose(y, order);
    Map(graph_, product, {in_order, Transpose(Broadcast(factor, view.shape), order)},
        in_order.shape());
    graph_.nodes.back().outputs[0] = id;
  }

  // Takes over a copy that only puts the output's first three axes in another order.
  void WriteInReadersOrder(Node& fused) {
    const ValueId y = fused.outputs[0];
    if (y == uses_.kept || uses_.readers[y].size() != 1 ||
        !IsMap(*uses_.readers[y].begin(), Fn::kInput))
      return;
    const Node& copy = **uses_.readers[y].begin();
    Strided& target = fused.targets[0];
    Shape order = Sequence(4);
    while (Coalesced({target.Permuted(order)}) != Coalesced(copy.views)) {
      if (!std::next_permutation(order.begin(), order.end() - 1)) return;
    }
    target = Strided::InOrder(target.shape, order);
    fused.outputs[0] = copy.outputs[0];
    replaced_.insert(&copy);
  }

  void Fuse(const Node& mix) {
    Walk walk;
    const Node* scores = FindScores(mix, walk);
    if (scores == nullptr) return;
    const auto operand = [&](const Node& product, size_t i) {
      return Tensor(graph_, product.inputs[i], WithHeadAxis(product.views[i]));
    };
    const auto [queries, query_factor] = SourceOf(operand(*scores, 0), true);
    const auto [keys, values] = SourcesOf(MoveAxis(operand(*scores, 1), 2, 3), operand(mix, 1));
    const auto& [k, v] = std::tie(keys.tensor, values.tensor);
    graph_.naming = mix.name;
    if (std::min(queries.shape()[2], k.shape()[2]) == 1 ||
        (for_cudnn_ && !(CudnnTakes(queries.shape(), k.shape(), v.shape()) &&
                         ConvertFormulas(walk, With(queries.shape(), 3, k.shape()[2])))))
      return;
    const auto scale = static_cast<float>(walk.scale * query_factor * keys.factor);
    if (!std::isnormal(scale)) return;
    const Tensor q =
        walk.level && walk.level->for_queries ? queries * *walk.level->for_queries : queries;

    const ValueId statistics = for_cudnn_ ? graph_.AddValue({q.size() / q.shape()[3]}) : kNoValue;
    Node fused = {.op = Op::kAttention,
                  .name = mix.name,
                  .outputs = {mix.outputs[0], statistics},
                  .targets = {Strided::Contiguous(With(q.shape(), 3, v.shape()[3]))},
                  .attention = {scale, walk.causal, walk.dropout.keep, walk.dropout.random_stream},
                  .on_scores = walk.on_scores,
                  .on_shares = walk.on_shares};
    for (const Tensor& x : {q, k, v}) {
      const bool in_place = HasAlignedRows(x.at, alignment_);
      fused.inputs.push_back(in_place ? x.value : Packed(graph_, x));
      fused.views.push_back(in_place ? x.at : Strided::Contiguous(x.shape()));
    }
    for (const Tensor& mask : walk.masks) {
      fused.inputs.push_back(mask.value);
      fused.views.push_back(mask.at);
    }
    WriteInReadersOrder(fused);
    replaced_.insert(&mix);
    if (walk.level && walk.level->for_results)
      return AddScaled(std::move(fused), *walk.level->for_results);
    graph_.nodes.push_back(std::move(fused));
  }

  Graph& graph_;
  const std::vector<Node> nodes_;
  const Uses uses_;
  const bool for_cudnn_;
  const int64_t alignment_;  // Of rows.
  std::set<const Node*> replaced_;
};

// Each layer may have had a mask of its own, as large as a head's scores.
void RemoveUnusedConstants(Graph& graph, ValueId result) {
  std::set<ValueId> used = {result};
  for (const Node& node : graph.nodes) used.insert(node.inputs.begin(), node.inputs.end());
  Graph kept;
  for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
    Value& value = graph.values[id];
    if (value.storage != Storage::kConstants) continue;
    const auto first = graph.constants.begin() + value.offset;
    const ValueId moved = kept.AddConstants({first, first + (used.contains(id) ? value.size : 0)});
    value = kept.values[moved];
  }
  graph.constants = std::move(kept.constants);
  graph.placed.clear();
}

}  // namespace

void FuseAttention(Graph& graph, ValueId result) {
  const bool found = AttentionFuser(graph, result).Run();
  RemoveUnusedNodes(graph, result);
  if (found) RemoveUnusedConstants(graph, result);
}

}  // namespace ddp::engine
