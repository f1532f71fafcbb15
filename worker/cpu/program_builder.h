#pragma once

#include <map>
#include <memory>
#include <utility>

#include "worker/cpu/program.h"

namespace ddp::cpu {

enum class Layout {
  kLanes,  // [group][feature][lane]; see kernels/vector_unit.h.
  kRows,   // As the graph has it. Weights, sums and constants are always like this.
};

// Collects kernel calls, converts layouts between them, and plans their memory.
//
// Neighbouring calls for each group share one loop, so a group goes through many layers while it
// is in cache. A buffer that never leaves its loop needs room for one group only.
class ProgramBuilder {
 public:
  explicit ProgramBuilder(const Graph& graph);

  int64_t samples() const { return graph_.samples; }
  int64_t groups() const { return DivideUp(samples(), lanes_); }
  int64_t lanes() const { return lanes_; }
  const Graph& graph() const { return graph_; }
  const Value& value(ValueId id) const { return graph_.values[id]; }

  // The layout that a value was written in.
  Layout LayoutOf(ValueId id) const;

  // These return buffers, and kNoBuffer for kNoValue.
  int In(ValueId id, Layout layout = Layout::kRows);
  int Out(ValueId id, Layout layout = Layout::kRows);
  // `floats` for each group.
  int GroupScratch(int64_t floats);
  // One for the micro-batch; it keeps its content from group to group.
  int SharedScratch(int64_t floats);

  // Both append a call of kernel(context, pointer to each buffer...).
  template <typename Kernel, typename... Buffers>
  void ForEachGroup(Kernel kernel, Buffers... buffers) {
    Append(true, Bind(std::move(kernel), std::index_sequence_for<Buffers...>(), {buffers...}));
  }
  template <typename Kernel, typename... Buffers>
  void Once(Kernel kernel, Buffers... buffers) {
    Append(false, Bind(std::move(kernel), std::index_sequence_for<Buffers...>(), {buffers...}));
  }

  // Appends a call of kernel(context, pointers) on the node's inputs, its outputs and then `more`,
  // which are all in `layout`.
  void OnNode(const Node& node, decltype(Call::kernel) kernel, const std::vector<int>& more = {},
              Layout layout = Layout::kRows);

  // The calls from here on can run apart from those before.
  void BeginBackward();

  std::unique_ptr<CpuProgram> Finish() &&;

 private:
  struct Buffer {
    Place place;
    int64_t floats = 0;  // For all groups.
  };

  template <typename Kernel, size_t... kIndex>
  static Call Bind(Kernel kernel, std::index_sequence<kIndex...> /*indices*/,
                   std::vector<int> buffers) {
    static_assert(sizeof...(kIndex) <= kMostBuffersACall);
    return {[kernel = std::move(kernel)](const Context& context, float* const* pointers) {
              kernel(context, pointers[kIndex]...);
            },
            std::move(buffers)};
  }

  int AddBuffer(Place place, int64_t floats);
  void Append(bool for_each_group, Call call);

  const Graph& graph_;
  int64_t lanes_;
  std::vector<Buffer> buffers_;
  std::map<std::pair<ValueId, Layout>, int> buffer_of_;
  std::map<ValueId, Layout> written_as_;
  std::vector<Segment> segments_;
  bool backward_ = false;
};

}  // namespace ddp::cpu
