// The types and layouts in which the libraries read and write a node's values.

#include "worker/engine/backend/cuda/lower/node_lowering.h"
#include "worker/engine/graph/narrow_values.h"

namespace ddp::engine::cuda {

ValueId NodeLowering::Staging(ValueId id) {
  return narrow() == IsNarrow(id) ? id : program_.AddScratch(Count(id), narrow());
}

ValueId NodeLowering::Operand(ValueId id) {
  if (id == kNoValue || narrow() == IsNarrow(id)) return id;
  if (!copies_.narrow.contains(id) && graph_.values[id].storage == Storage::kWeights)
    NarrowWeights();
  if (!copies_.narrow.contains(id)) Copy(All(id), All(copies_.narrow[id] = Staging(id)));
  return copies_.narrow.at(id);
}

// One kernel converts a whole run of the products' weights, with whatever lies between them.
void NodeLowering::NarrowWeights() {
  constexpr int64_t kWidestGap = 1 << 18;  // It takes about as long as a launch.
  std::multimap<int64_t, ValueId> weights;
  for (const Node& node : graph_.nodes) {
    for (const ValueId id : node.inputs) {
      if (IsGemm(node.op) && id != kNoValue && graph_.values[id].storage == Storage::kWeights)
        weights.emplace(graph_.values[id].offset, id);
    }
  }
  for (auto first = weights.begin(), last = first; first != weights.end(); first = last) {
    Range run = {first->first, first->first};
    for (; last != weights.end() && last->first <= run.end + kWidestGap; ++last)
      run.end = std::max(run.end, last->first + Count(last->second));
    run.end = RoundUp(run.end, 8);  // Weights are padded by more than that.
    const ValueId all = program_.AddScratch(run.size(), true);
    Copy(All(program_.AddWeights(run)), All(all));
    for (auto weight = first; weight != last; ++weight) {
      const int64_t start = weight->first - run.first;
      copies_.narrow[weight->second] =
          program_.AddPart(all, {start, start + Count(weight->second)});
    }
  }
}

std::pair<ValueId, bool> NodeLowering::Matrices(size_t input) {
  Strided view = node_.views[input];
  const bool transposed = !view.HasRows();
  if (transposed) {
    for (Shape* sizes : {&view.shape, &view.strides})
      std::swap(sizes->back(), (*sizes)[sizes->size() - 2]);
  }
  if (view.IsAllOf(Count(in_[input]))) return {Operand(in_[input]), transposed};
  const ValueId packed = program_.AddScratch(view.size(), narrow());
  Copy(Viewed(in_[input], view), All(packed));
  return {packed, transposed};
}

Access NodeLowering::Rows(ValueId padded, int64_t columns) const {
  const int64_t pitch = Pitch(columns);
  return Viewed(padded, {{graph_.values[padded].size / pitch, columns}, {pitch, 1}});
}

ValueId NodeLowering::Padded(ValueId id, int64_t columns, bool narrow) {
  if (Pitch(columns) == columns) return narrow ? Operand(id) : id;
  if (const auto found = copies_.padded.find(id);
      found != copies_.padded.end() && IsNarrow(found->second) == narrow)
    return found->second;
  const ValueId padded = program_.AddScratch(Count(id) / columns * Pitch(columns), narrow);
  Copy(All(id), Rows(padded, columns));
  return copies_.padded[id] = padded;
}

ValueId NodeLowering::PaddedRoom(ValueId id, int64_t columns) {
  if (id == kNoValue || Pitch(columns) == columns) return id;
  return program_.AddScratch(Count(id) / columns * Pitch(columns), IsNarrow(id));
}

void NodeLowering::Unpad(ValueId id, ValueId padded, int64_t columns) {
  if (padded != id) Copy(Rows(copies_.padded[id] = padded, columns), All(id));
}

}  // namespace ddp::engine::cuda
