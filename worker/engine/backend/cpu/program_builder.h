#pragma once

#include <map>
#include <memory>
#include <utility>

#include "worker/engine/backend/cpu/program.h"

namespace ddp::engine::cpu {

enum class Layout {
  kLanes,  // [group][feature][lane]; see kernels/vector_unit.h.
  kRows,   // As the graph has it. Weights, sums and constants are always like this.
};

// Collects kernel calls, converts layouts between them, and plans their memory.
//
// Neighbouring calls that take equally many samples at a time share one loop, so those samples go
// through many kernels while they are in cache. A buffer that never leaves its loop needs room for
// one turn only.
class ProgramBuilder {
 public:
  // Appends the calls that write a value to `slices`, `width` samples at a time.
  using Recipe = std::function<void(int64_t width, int slices)>;

  explicit ProgramBuilder(const Graph& graph);

  int64_t samples() const { return graph_.samples; }
  int64_t groups() const { return DivideUp(samples(), lanes_); }
  int64_t lanes() const { return lanes_; }
  const Graph& graph() const { return graph_; }
  const Value& value(ValueId id) const { return graph_.values[id]; }

  // The layout that a value was written in.
  Layout LayoutOf(ValueId id) const;
  // The width of the loop that is writing it now. Otherwise all samples.
  int64_t WidthOf(ValueId id) const;

  // These return buffers, and kNoBuffer for kNoValue.
  int In(ValueId id, Layout layout = Layout::kRows);
  int Out(ValueId id, Layout layout = Layout::kRows);
  // A value's rows, of which each turn sees its own samples' equal part.
  int SlicesIn(ValueId id, int64_t width);
  int SlicesOut(ValueId id, int64_t width) {
    return width == samples() ? Out(id) : Slices(Out(id));
  }
  // `floats` for each group.
  int GroupScratch(int64_t floats);
  // One for the micro-batch; it keeps its content from turn to turn.
  int SharedScratch(int64_t floats);
  // For the length of one call. All get the same, which therefore stays in cache.
  int CallScratch(int64_t floats);

  // Leaves a cheap value to be computed in each loop that reads it, so that it is never stored.
  void Defer(const Node& node, ValueId id, Recipe recipe);

  // These append a call of kernel(context, pointer to each buffer...).
  template <typename Kernel, typename... Buffers>
  void InTurnsOf(int64_t width, Kernel kernel, Buffers... buffers) {
    Append(width, Bind(std::move(kernel), std::index_sequence_for<Buffers...>(), {buffers...}));
  }
  template <typename Kernel, typename... Buffers>
  void ForEachGroup(Kernel kernel, Buffers... buffers) {
    InTurnsOf(lanes_, std::move(kernel), buffers...);
  }
  template <typename Kernel, typename... Buffers>
  void Once(Kernel kernel, Buffers... buffers) {
    InTurnsOf(samples(), std::move(kernel), buffers...);
  }

  // Appends a call of kernel(context, pointers) on the node's inputs, its outputs and then `more`,
  // which are all in `layout`.
  void OnNode(const Node& node, decltype(Call::kernel) kernel, const std::vector<int>& more = {},
              Layout layout = Layout::kRows);

  // What a profile calls the next calls. The first of them gets the flops.
  void Label(std::string name, double flops) { label_ = {std::move(name), flops}; }

  // The calls from here on can run apart from those before.
  void BeginBackward();

  std::unique_ptr<CpuProgram> Finish() &&;

 private:
  // One with a sample_pitch is a view of another.
  struct Buffer {
    Place place;
    int64_t floats = 0;
    int base = kNoBuffer;
  };

  struct Naming {
    std::string name;
    double flops = 0;
  };

  struct Deferred {
    Naming label;
    Recipe recipe;
    size_t latest_loop = 0;
    int latest_slices = kNoBuffer;
  };

  template <typename Kernel, size_t... kIndex>
  static Call Bind(Kernel kernel, std::index_sequence<kIndex...> /*indices*/,
                   std::vector<int> buffers) {
    static_assert(sizeof...(kIndex) <= kMaxBuffersACall);
    return {[kernel = std::move(kernel)](const Context& context, float* const* pointers) {
              kernel(context, pointers[kIndex]...);
            },
            std::move(buffers)};
  }

  int AddBuffer(Place place, int64_t floats);
  int Slices(int buffer, int64_t sample_pitch);
  int Slices(int buffer) { return Slices(buffer, buffers_[buffer].floats / samples()); }
  void Compute(const Deferred& deferred, int64_t width, int slices);
  // Whether the present loop uses this buffer, by slices or else as a whole.
  bool LoopUses(int base, bool by_slices) const;
  void Append(int64_t width, Call call);

  const Graph& graph_;
  int64_t lanes_;
  std::vector<Buffer> buffers_;
  std::map<std::pair<ValueId, Layout>, int> buffer_of_;
  std::map<ValueId, Layout> written_as_;
  std::map<ValueId, Deferred> deferred_;
  std::vector<Segment> segments_;
  int call_scratch_;
  bool backward_ = false;
  Naming label_;
};

}  // namespace ddp::engine::cpu
