#include "worker/engine/graph/along_axes.h"
#include "worker/engine/graph/layers.h"
#include "worker/engine/graph/passes.h"

namespace ddp::engine {
namespace {

// Whether views that differ only in their offsets show each of `floats` once.
bool AreEqualPartsOf(const std::vector<Strided>& views, int64_t floats) {
  Shape offsets;
  for (const Strided& view : views) {
    if (view.shape != views[0].shape || view.strides != views[0].strides) return false;
    offsets.push_back(view.offset);
  }
  std::sort(offsets.begin(), offsets.end());
  Strided all = {views[0].shape, views[0].strides};
  all.shape.push_back(std::ssize(views));
  all.strides.push_back(offsets[1]);
  return Strided{{all.shape.back()}, {offsets[1]}}.Offsets() == offsets &&
         all.Permuted(all.MemoryOrder()).IsAllOf(floats);
}

// Reverse mode. A value's gradient is laid out like the value. Its parts are added last reader
// first, an order that the model alone decides.
class Differentiator {
 public:
  Differentiator(Graph& graph, int64_t trained_size)
      : graph_(graph), needed_(graph.values.size()), parts_(needed_.size()), uses_(needed_.size()) {
    for (size_t id = 0; id < needed_.size(); ++id) {
      const Value& value = graph.values[id];
      needed_[id] = value.storage == Storage::kWeights && value.offset < trained_size;
      if (needed_[id]) trained_.push_back(static_cast<ValueId>(id));
    }
    for (const Node& node : graph.nodes) {
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (!Needs(node.inputs[i])) continue;
        ++uses_[node.inputs[i]];
        if (node.op != Op::kBatchNorm || i < kRunningMean) needed_[node.outputs[0]] = true;
      }
    }
  }

  void Run(ValueId stats) {
    graph_.origin = stats;
    Add(stats, Tensor::Known({kStatsSize}, {1, 0, 0, 0, 0}, Element::kFloat));
    for (const ValueId id : trained_) {
      if (uses_[id] == 0) Deliver(id);
    }
    for (size_t index = graph_.nodes.size(); index-- > 0;) {
      const Node node = graph_.nodes[index];
      graph_.naming = node.name;
      graph_.origin = node.outputs[0];
      if (node.op == Op::kBatchNorm) {
        // If the layer is called again, that call shrinks this one's share of the statistics.
        float& share = shares_.try_emplace(node.inputs[kRunningMean], 1).first->second;
        for (const size_t i : {0, 1}) {
          const Tensor change = Flat(node.outputs[2 + i]);
          Add(node.inputs[kRunningMean + i], share == 1 ? change : change * share);
        }
        share *= 1 - node.norm.momentum;
      }
      if (!parts_[node.outputs[0]].empty()) Backward(index, node, Total(node.outputs[0]));
      // A weight's gradient is finished as early as can be, so that it can travel.
      for (const ValueId id : node.inputs) {
        if (Needs(id) && --uses_[id] == 0 && graph_.values[id].storage == Storage::kWeights)
          Deliver(id);
      }
    }
  }

 private:
  static constexpr size_t kRunningMean = 3;

  // Adds `source` to the elements of a gradient that `target` shows.
  struct Part {
    Strided target;
    Tensor source;
  };

  bool Needs(ValueId id) const { return id != kNoValue && needed_[id]; }
  int64_t SizeOf(ValueId id) const { return id == kNoValue ? 0 : graph_.values[id].size; }
  int64_t SizeIfNeeded(ValueId id) const { return Needs(id) ? SizeOf(id) : 0; }
  Tensor Flat(ValueId id) const { return {graph_, id, Strided::Contiguous({SizeOf(id)})}; }

  void Add(ValueId id, const Tensor& flat) { Add(id, Strided::Contiguous(flat.shape()), flat); }

  void Add(ValueId id, Strided target, const Tensor& source) {
    if (!Needs(id)) return;
    Shape repeated;
    for (int64_t axis = 0; axis < target.rank(); ++axis) {
      if (target.Repeats(axis)) repeated.push_back(axis), target.shape[axis] = 1;
    }
    const Shape order = target.MemoryOrder();
    parts_[id].push_back({target.Permuted(order), Transpose(Sum(source, repeated), order)});
  }

  // As one axis, which may be a view.
  Tensor Total(ValueId id) {
    const int64_t size = SizeOf(id);
    const std::vector<Part> parts = std::move(parts_[id]);
    if (parts.empty()) return Broadcast(0, {size});
    if (std::all_of(parts.begin(), parts.end(),
                    [&](const Part& part) { return part.target.IsAllOf(size); })) {
      Tensor total = Reshape(parts[0].source, {size});
      for (size_t i = 1; i < parts.size(); ++i) total = total + Reshape(parts[i].source, {size});
      return total;
    }
    Node node = {.op = Op::kAssemble, .overlapping = true};
    for (const Part& part : parts) {
      const Tensor source = Placed(graph_, part.source);
      node.inputs.push_back(source.value);
      node.views.push_back(source.at);
      node.targets.push_back(part.target);
    }
    return Emit(graph_, node, Strided::Contiguous({size}));
  }

  void Deliver(ValueId weight) {
    Tensor total = Total(weight);
    // The gradient of a sum passes on unchanged, so another value may still be waiting for it.
    const auto shares = [&](const std::vector<Part>& parts) {
      return std::any_of(parts.begin(), parts.end(),
                         [&](const Part& part) { return part.source.value == total.value; });
    };
    if (!total.known && std::any_of(parts_.begin(), parts_.end(), shares)) total = total * 1;
    MoveToSums(graph_, Packed(graph_, total), graph_.values[weight].offset);
  }

  // Appends a node with `origin`'s settings. Its outputs add to the gradients of `targets`.
  void Flow(Node origin, Op op, std::vector<ValueId> inputs, const std::vector<ValueId>& targets,
            std::vector<int64_t> sizes = {}) {
    if (std::none_of(targets.begin(), targets.end(), [&](ValueId id) { return Needs(id); })) return;
    origin.op = op;
    origin.inputs = std::move(inputs);
    origin.relu &= op == Op::kBatchNormGradient;
    for (size_t i = sizes.size(); i < targets.size(); ++i)
      sizes.push_back(i == 0 ? SizeOf(targets[i]) : SizeIfNeeded(targets[i]));
    const std::vector<ValueId> outputs = Emit(graph_, std::move(origin), sizes);
    for (size_t i = 0; i < targets.size(); ++i) {
      if (outputs[i] != kNoValue) Add(targets[i], Flat(outputs[i]));
    }
  }

  void Backward(size_t index, const Node& node, const Tensor& gradient) {
    const std::vector<ValueId>& in = node.inputs;
    const std::vector<ValueId>& out = node.outputs;
    const auto dy = [&] { return Packed(graph_, gradient); };
    const Slab& slab = node.slab;
    switch (node.op) {
      case Op::kMap:
        return MapBackward(node, gradient);
      case Op::kAssemble:
        return AssembleBackward(node, gradient);
      case Op::kMatMul:
        return MatMulBackward(node, gradient);
      case Op::kSum:
        return Add(in[0], Broadcast(Reshape(gradient, {slab.outer, 1, slab.inner}),
                                    {slab.outer, slab.length, slab.inner}));
      case Op::kResample:
        return Flow(Reversed(node), Op::kResample, {dy()}, {in[0]});
      case Op::kGather:
        return Flow(node, Op::kScatter, {dy(), in[1]}, {in[0]});
      case Op::kScatter:  // picking.cc lets a gradient reach only those that add or replace.
        return Flow(node, Op::kGather, {dy(), in[1]}, {in[0]});
      case Op::kLinear:
        return LayerBackward(node, gradient, Op::kLinearWeightGradient, Op::kLinearInputGradient);
      case Op::kConv:
        return LayerBackward(node, gradient, Op::kConvWeightGradient, Op::kConvInputGradient);
      case Op::kConvInputGradient: {
        const ValueId packed = dy();
        Flow(node, Op::kConvWeightGradient, {packed, in[0]}, {in[1], kNoValue});
        return Flow(node, Op::kConv, {packed, in[1], kNoValue}, {in[0]});
      }
      case Op::kMaxPool:
        return Flow(node, Op::kMaxPoolGradient, {dy(), out[1]}, {in[0]});
      case Op::kSoftmax:
        return Flow(node, Op::kSoftmaxGradient, {dy(), out[0]}, {in[0]});
      case Op::kAttention:
        return AttentionBackward(node, dy());
      case Op::kLayerNorm:
        return Flow(node, Op::kLayerNormGradient, {dy(), in[0], out[1], in[1]}, in);
      case Op::kBatchNorm:
        return Flow(node, Op::kBatchNormGradient, {dy(), in[0], out[1], in[1], in[2]},
                    {in[0], in[1], in[2]}, {SizeIfNeeded(in[0]), slab.length, slab.length});
      case Op::kCrossEntropy:  // It is the loss itself, so its own gradient is 1.
        return Add(in[0], Flat(graph_.nodes[index].outputs[1] = graph_.AddValue({SizeOf(in[0])})));
      default:  // The others have no input or no gradient, or come only from this pass.
        return;
    }
  }

  static Node Reversed(Node node) {
    Taps reversed(node.slab.length);
    node.slab.length = std::ssize(*node.taps);
    for (int32_t j = 0; j < node.slab.length; ++j) {
      for (const Tap& tap : (*node.taps)[j]) reversed[tap.source].push_back({j, tap.weight});
    }
    node.taps = std::make_shared<Taps>(std::move(reversed));
    return node;
  }

  void LayerBackward(const Node& node, const Tensor& gradient, Op to_weight, Op to_input) {
    const ValueId dy =
        Packed(graph_, node.relu ? Apply(Fn::kGate, {gradient, Flat(node.outputs[0])}) : gradient);
    Flow(node, to_weight, {node.inputs[0], dy}, {node.inputs[1], node.inputs[2]});
    Flow(node, to_input, {dy, node.inputs[1]}, {node.inputs[0]});
  }

  void MapBackward(const Node& node, const Tensor& gradient) {
    const Shape& shape = node.views[0].shape;
    std::vector<Tensor> inputs;
    std::vector<bool> wanted;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      inputs.emplace_back(graph_, node.inputs[i], node.views[i]);
      wanted.push_back(Needs(node.inputs[i]));
    }
    inputs.push_back(Reshape(Flat(node.outputs[0]), shape));
    inputs.push_back(Reshape(gradient, shape));
    FusedExpr expr = GradientOf(node.expr, wanted);
    const std::vector<int> by_input = std::exchange(expr.results, {});
    const auto place_of = [&](int step) {
      return std::find(expr.results.begin(), expr.results.end(), step) - expr.results.begin();
    };
    for (const int step : by_input) {
      if (step >= 0 && expr.steps[step].fn != Fn::kInput &&
          place_of(step) == std::ssize(expr.results))
        expr.results.push_back(step);
    }
    std::vector<Tensor> results = Map(graph_, expr, inputs, shape);
    results.push_back(inputs.back());  // For the gradients that pass unchanged.
    for (size_t i = 0; i < by_input.size(); ++i) {
      if (by_input[i] >= 0) Add(node.inputs[i], node.views[i], results[place_of(by_input[i])]);
    }
  }

  void AssembleBackward(const Node& node, const Tensor& gradient) {
    const Tensor whole = gradient.known
                             ? Tensor::Known(gradient.shape(), gradient.Numbers(), gradient.type)
                             : Flat(Packed(graph_, gradient));
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Tensor part = whole.Viewed(node.targets[i]);
      const bool zero = part.known && part.size() == 1 && part.Numbers()[0] == 0;
      if (!zero) Add(node.inputs[i], node.views[i], part);
    }
  }

  void MatMulBackward(const Node& node, const Tensor& gradient) {
    const auto flip = [](const Tensor& x) { return MoveAxis(x, -1, -2); };
    const Tensor a(graph_, node.inputs[0], node.views[0]);
    const Tensor b(graph_, node.inputs[1], node.views[1]);
    Shape shape = a.shape();
    shape.back() = b.shape().back();
    const Tensor dy = Reshape(gradient, shape);
    // Each gradient comes out with its operand's innermost axis innermost.
    const auto flow = [&](const Tensor& to, const Tensor& left, const Tensor& right) {
      if (!Needs(to.value)) return;
      Add(to.value, to.at,
          to.at.strides.back() == 1 ? MatMul(graph_, left, right)
                                    : flip(MatMul(graph_, flip(right), flip(left))));
    };
    flow(a, dy, flip(b));
    flow(b, flip(a), dy);
  }

  void AttentionBackward(const Node& node, ValueId dy) {
    const std::vector<ValueId>& in = node.inputs;
    Node backward = node;
    backward.op = Op::kAttentionGradient;
    backward.inputs.insert(backward.inputs.begin() + 3, {node.outputs[0], dy, node.outputs[1]});
    backward.views.insert(backward.views.begin() + 3, 2, node.targets[0]);
    backward.targets.assign(node.views.begin(), node.views.begin() + 3);
    if (in[0] == in[1] && in[0] == in[2] && AreEqualPartsOf(backward.targets, SizeOf(in[0])))
      return Add(in[0], Flat(Emit(graph_, backward, Shape{SizeOf(in[0]), 0, 0})[0]));
    Shape sizes;
    for (Strided& target : backward.targets) {
      target = Strided::InOrder(target.shape, target.MemoryOrder());
      sizes.push_back(target.size());
    }
    const std::vector<ValueId> outputs = Emit(graph_, backward, sizes);
    for (size_t i = 0; i < outputs.size(); ++i)
      Add(in[i], node.views[i], {graph_, outputs[i], backward.targets[i]});
  }

  Graph& graph_;
  std::vector<bool> needed_;
  std::vector<std::vector<Part>> parts_;
  std::vector<int> uses_;  // Those that the backward pass has yet to visit.
  std::vector<ValueId> trained_;
  std::map<ValueId, float> shares_;  // By running mean.
};

}  // namespace

void Differentiate(Graph& graph, ValueId stats, int64_t trained_size) {
  Differentiator(graph, trained_size).Run(stats);
}

}  // namespace ddp::engine
