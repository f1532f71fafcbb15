#include "worker/engine/onnx/rebatch.h"

namespace ddp::engine {
namespace {

int64_t ProbedAxis(const Shape& shape) {
  const auto found = std::find_if(shape.begin(), shape.end(), [](int64_t size) {
    return size > 0 && size % Rebatcher::kProbeSamples == 0;
  });
  return found == shape.end() ? -1 : found - shape.begin();
}

int64_t VolumeFrom(const Shape& shape, int64_t axis) {
  return Volume({shape.begin() + axis, shape.end()});
}

bool IsUniform(const Tensor& x, int64_t axis) {
  return x.shape()[axis] == 1 || x.at.strides[axis] == 0 ||
         (x.known && Broadcast(Slice(x, axis, 0, 1), x.shape()).Numbers() == x.Numbers());
}

bool Broadcasts(const std::string& op) {
  static const ImportRules elementwise = ElementwiseRules();
  return (elementwise.contains(op) && op != "CastLike") || op == "Concat" || op == "Attention";
}

}  // namespace

Shape ResolveReshape(const Shape& from, Shape target, bool allow_zero) {
  for (size_t i = 0; i < target.size() && i < from.size(); ++i) {
    if (target[i] == 0 && !allow_zero) target[i] = from[i];
  }
  if (const auto open = std::find(target.begin(), target.end(), -1); open != target.end()) {
    *open = 1;
    const int64_t rest = Volume(target);
    *open = rest > 0 && Volume(from) % rest == 0 ? Volume(from) / rest : -1;
  }
  return target;
}

Rebatcher::Carrier Rebatcher::CarrierOf(const std::string& name) const {
  const auto found = carriers_.find(name);
  return found == carriers_.end() ? Carrier() : found->second;
}

void Rebatcher::Before(const onnx::NodeProto& node, std::vector<MaybeTensor>& inputs) {
  const Tensor* leader = nullptr;
  int64_t from_end = 0;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (!inputs[i]) continue;
    if (probing_) carriers_.try_emplace(node.input(i), Carrier{ProbedAxis(inputs[i]->shape())});
    const int64_t axis = CarrierOf(node.input(i)).axis;
    if (axis >= 0) leader = &*inputs[i], from_end = leader->rank() - axis;
  }
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (!inputs[i] || CarrierOf(node.input(i)).axis >= 0) continue;
    Tensor& other = *inputs[i];
    // Such as the token types of a batch, which go through an embedding before they meet it.
    if (other.known && other.rank() > 1 && other.shape()[0] == exported_ && IsUniform(other, 0))
      other = Broadcast(Slice(other, 0, 0, 1), other.shape());
    if (leader == nullptr || other.rank() < from_end || !Broadcasts(node.op_type())) continue;
    const int64_t axis = other.rank() - from_end;
    const int64_t size = leader->shape()[leader->rank() - from_end];
    if (other.shape()[axis] != size / samples_ * exported_ || !IsUniform(other, axis)) continue;
    Shape shape = other.shape();
    shape[axis] = size;
    other = Broadcast(Slice(other, axis, 0, 1), shape);
  }
}

void Rebatcher::After(const onnx::NodeProto& node, const std::vector<MaybeTensor>& inputs,
                      const Tensors& outputs) {
  if (!probing_) return;
  Carrier source;
  for (int i = std::ssize(inputs) - 1; i >= 0; --i) {
    const Carrier carrier = CarrierOf(node.input(i));
    const bool gives_values = i == 0 || node.op_type() != "CastLike";
    if (carrier.axis >= 0 && gives_values && !inputs[i]->known) source = carrier;
  }
  const bool reduces = node.op_type().starts_with("Reduce") || node.op_type().ends_with("Loss");
  for (int i = 0; i < std::ssize(outputs) && i < node.output_size(); ++i) {
    const int64_t axis = ProbedAxis(outputs[i].shape());
    Require(axis >= 0 || source.axis < 0 || outputs[i].known || reduces,
            "it picks among the samples of a batch.");
    carriers_.try_emplace(node.output(i), Carrier{axis, source.inner}).first->second.axis = axis;
    shapes_[node.output(i)] = outputs[i].shape();
  }
}

Shape Rebatcher::Target(const onnx::NodeProto& node, const Tensor& x, Shape target) {
  const int64_t axis = CarrierOf(node.input(0)).axis;
  if (axis < 0) return target;
  if (!probing_) {
    Shape shape = shapes_.at(node.output(0));
    for (int64_t& size : shape) {
      if (size % kProbeSamples == 0) size = size / kProbeSamples * samples_;
    }
    return shape;
  }
  if (node.op_type() != "Expand") return ReshapeTarget(node, x.shape(), std::move(target));
  if (const int64_t at = std::ssize(target) - x.rank() + axis; at >= 0) target[at] = 1;
  return target;
}

// The batch keeps its place in the row-major order, which tells the axes that can carry it.
Shape Rebatcher::ReshapeTarget(const onnx::NodeProto& node, const Shape& from, Shape target) {
  const Carrier carrier = CarrierOf(node.input(0));
  const int64_t stride = carrier.inner * VolumeFrom(from, carrier.axis + 1);
  Shape exported = from;
  exported[carrier.axis] = from[carrier.axis] / kProbeSamples * exported_;
  if (const int64_t computed = ProbedAxis(target); computed >= 0)
    target[computed] = target[computed] / kProbeSamples * exported_;
  target = ResolveReshape(exported, std::move(target), false);
  Require(Volume(target) == Volume(exported), "it cannot turn the shape ", FormatShape(exported),
          " into ", FormatShape(target), ". Check its sizes against the data's shape.");
  // Only a batch of 1 leaves a choice: an axis of its own, or else one that this node changes.
  int64_t best = -1;
  int best_score = -1;
  for (int64_t axis = 0; axis < std::ssize(target); ++axis) {
    const int64_t inner = VolumeFrom(target, axis + 1);
    if (inner == 0 || stride % inner != 0 || target[axis] % (stride / inner * exported_) != 0)
      continue;
    const bool unchanged = axis < carrier.axis && target[axis] == exported[axis];
    const int score = unchanged ? 0 : target[axis] == exported_ ? 2 : 1;
    if (score > best_score) best = axis, best_score = score;
  }
  Require(best >= 0, "it mixes the samples of a batch.");
  carriers_[node.output(0)] = {best, stride / VolumeFrom(target, best + 1)};
  target[best] = target[best] / exported_ * kProbeSamples;
  return target;
}

}  // namespace ddp::engine
