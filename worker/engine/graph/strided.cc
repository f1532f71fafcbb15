#include "worker/engine/graph/strided.h"

#include <algorithm>
#include <numeric>

namespace ddp::engine {

Shape Sequence(int64_t count) {
  Shape numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Strided Strided::Contiguous(const Shape& shape) {
  return InOrder(shape, Sequence(std::ssize(shape)));
}

Strided Strided::InOrder(const Shape& shape, const Shape& order) {
  Strided view = {shape, Shape(shape.size())};
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    view.strides[*axis] = stride;
    stride = Volume({stride, shape[*axis]});
  }
  return view;
}

bool Strided::Repeats() const {
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (Repeats(axis)) return true;
  }
  return false;
}

bool Strided::IsAllOf(int64_t floats) const {
  const Strided flat = Coalesced({*this})[0];
  return offset == 0 && flat.shape == Shape{floats} && (flat.strides[0] == 1 || floats == 1);
}

bool Strided::HasRows() const {
  const int64_t last = rank() - 1;
  return (strides[last] == 1 || shape[last] == 1) &&
         (strides[last - 1] >= shape[last] || shape[last - 1] == 1);
}

Shape Strided::MemoryOrder() const {
  Shape order = Sequence(rank());
  Shape moving = order;  // The others have no place in memory, and stay where they are.
  std::erase_if(moving, [&](int64_t axis) { return shape[axis] == 1 || strides[axis] == 0; });
  Shape sorted = moving;
  std::stable_sort(sorted.begin(), sorted.end(), [&](int64_t a, int64_t b) {
    return std::abs(strides[a]) > std::abs(strides[b]);
  });
  for (size_t i = 0; i < moving.size(); ++i) order[moving[i]] = sorted[i];
  return order;
}

Strided Strided::Permuted(const Shape& order) const {
  Strided view = {.offset = offset};
  for (const int64_t axis : order) {
    view.shape.push_back(shape[axis]);
    view.strides.push_back(strides[axis]);
  }
  return view;
}

Strided Strided::Broadcast(const Shape& to) const {
  Strided view = {to, Shape(to.size()), offset};
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] != 1) view.strides[view.rank() - rank() + axis] = strides[axis];
  }
  return view;
}

std::optional<Strided> Strided::Reshaped(const Shape& to) const {
  Strided view = {to, Shape(to.size()), offset};
  if (size() == 0) return view;
  Strided rest = Coalesced({*this})[0];
  int64_t source = rest.rank() - 1;
  for (int64_t axis = view.rank() - 1; axis >= 0; --axis) {
    if (to[axis] == 1) continue;
    if (rest.shape[source] == 1) --source;
    if (rest.shape[source] % to[axis] != 0) return std::nullopt;
    view.strides[axis] = rest.strides[source];
    rest.shape[source] /= to[axis];
    rest.strides[source] *= to[axis];
  }
  return view;
}

// Each axis must move along just one of the source's, and together they must stay within it.
std::optional<Strided> Strided::Through(const Strided& source) const {
  const Strided from = Coalesced({source})[0];
  const Shape steps = Contiguous(from.shape).strides;
  Strided view = {shape, Shape(shape.size()), from.offset};
  Shape last(steps.size());
  for (int64_t along = 0; along < from.rank(); ++along) {
    last[along] = offset / steps[along] % from.shape[along];
    view.offset += last[along] * from.strides[along];
  }
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] == 1 || strides[axis] == 0) continue;
    if (strides[axis] < 0) return std::nullopt;
    int64_t along = 0;
    while (steps[along] > strides[axis]) ++along;
    const int64_t step = strides[axis] / steps[along];
    last[along] += step * (shape[axis] - 1);
    if (strides[axis] % steps[along] != 0 || last[along] >= from.shape[along]) return std::nullopt;
    view.strides[axis] = step * from.strides[along];
  }
  return view;
}

std::vector<int64_t> Strided::Offsets() const {
  if (size() == 0) return {};
  std::vector<int64_t> offsets = {offset};
  offsets.reserve(size());
  for (int64_t axis = rank() - 1; axis >= 0; --axis) {
    const size_t inner = offsets.size();
    for (int64_t index = 1; index < shape[axis]; ++index) {
      for (size_t i = 0; i < inner; ++i) offsets.push_back(offsets[i] + index * strides[axis]);
    }
  }
  return offsets;
}

std::vector<Strided> Coalesced(const std::vector<Strided>& views) {
  std::vector<Strided> merged(views.size());
  for (int64_t axis = 0; !views.empty() && axis < views[0].rank(); ++axis) {
    const int64_t size = views[0].shape[axis];
    if (size == 1) continue;
    bool joins = merged[0].rank() > 0;
    for (size_t i = 0; joins && i < views.size(); ++i) {
      joins = merged[i].strides.back() == views[i].strides[axis] * size;
    }
    for (size_t i = 0; i < views.size(); ++i) {
      if (!joins) merged[i].shape.push_back(1), merged[i].strides.push_back(0);
      merged[i].shape.back() *= size;
      merged[i].strides.back() = views[i].strides[axis];
    }
  }
  for (size_t i = 0; i < views.size(); ++i) {
    if (merged[i].rank() == 0) merged[i] = {{1}, {1}};
    merged[i].offset = views[i].offset;
  }
  return merged;
}

}  // namespace ddp::engine
