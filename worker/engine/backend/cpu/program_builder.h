#pragma once

#include <map>
#include <memory>
#include <utility>

#include "worker/engine/backend/cpu/program.h"

namespace ddp::engine::cpu {

enum class Layout {
  kLanes,   // [group][feature][lane]; see kernels/vector_unit.h.
  kRows,    // As the graph has it. Weights, sums and constants are always like this.
  kNarrow,  // The same in bfloat16.
};

// How a loop goes through a value: `width` samples in a turn, or one band of one sample's elements.
struct Turns {
  int64_t width = 0;
  std::vector<Range> bands;  // They may overlap where they are only read.

  bool operator==(const Turns&) const = default;
};

// Collects kernel calls, converts layouts between them, and plans their memory.
//
// Neighbouring calls that take equally many turns share one loop, so a turn's data goes through
// many kernels while it is in cache. A buffer that never leaves its loop needs room for one turn
// only.
class ProgramBuilder {
 public:
  // Appends the calls that write a value to `slices`.
  using Recipe = std::function<void(const Turns& turns, int slices)>;

  explicit ProgramBuilder(const Graph& graph);

  int64_t samples() const { return graph_.samples; }
  int64_t groups() const { return DivideUp(samples(), lanes_); }
  int64_t lanes() const { return lanes_; }
  const Graph& graph() const { return graph_; }
  const Value& value(ValueId id) const { return graph_.values[id]; }

  // The layout in which the graph wants a value, and the one that it was written in.
  Layout StoredAs(ValueId id) const {
    return id != kNoValue && value(id).narrow ? Layout::kNarrow : Layout::kRows;
  }
  Layout LayoutOf(ValueId id) const;
  // That of the products' operands.
  Layout OperandLayout() const {
    return graph_.precision == Precision::kBf16 ? Layout::kNarrow : Layout::kRows;
  }
  // Those of the loop that is writing it now, if its bands start at multiples of `granule`.
  Turns TurnsOf(ValueId id, int64_t granule) const;

  // These return buffers, and kNoBuffer for kNoValue.
  int In(ValueId id, Layout layout = Layout::kRows);
  int Out(ValueId id, Layout layout = Layout::kRows);
  // In the place of `input`, which the call must read first, if nothing else needs that.
  int OutOver(ValueId id, ValueId input);
  // A value's rows, of which each turn sees its own part.
  int SlicesIn(ValueId id, const Turns& turns, Layout layout = Layout::kRows);
  int SlicesOut(ValueId id, const Turns& turns, Layout layout = Layout::kRows) {
    return Slices(Out(id, layout), turns);
  }
  // `floats` for each group.
  int GroupScratch(int64_t floats);
  // One for the micro-batch; it keeps its content from turn to turn.
  int SharedScratch(int64_t floats) { return AddBuffer({}, floats); }
  // For the length of one call. All get the same, which therefore stays in cache.
  int CallScratch(int64_t floats);
  // What `pack` makes of a trained or frozen weight, once a step. Calls get null for it if the
  // value is something else, or if the step does without.
  int Packed(ValueId weight, int64_t floats, Packer::Pack pack);

  // Whether the value is a part of the sums. Its kernel must then add it to the Context's siblings.
  bool ClaimSum(ValueId id);

  // Leaves a cheap value to be computed in each loop that reads it, so that it is never stored.
  // Bands must consist of whole runs of `granule` elements for that.
  void Defer(const Node& node, ValueId id, int64_t granule, Recipe recipe);

  // These append a call of kernel(context, each buffer...).
  template <typename Kernel, typename... Buffers>
  void InTurns(const Turns& turns, Kernel kernel, Buffers... buffers) {
    Append(turns, Bind(std::move(kernel), std::index_sequence_for<Buffers...>(), {buffers...}));
  }
  template <typename Kernel, typename... Buffers>
  void ForEachGroup(Kernel kernel, Buffers... buffers) {
    InTurns({lanes_}, std::move(kernel), buffers...);
  }
  template <typename Kernel, typename... Buffers>
  void Once(Kernel kernel, Buffers... buffers) {
    InTurns({samples()}, std::move(kernel), buffers...);
  }

  // Appends a call of kernel(context, buffers) on the node's inputs, its outputs and then `more`.
  // Values are in `layout`, and kNarrow leaves each as it is stored.
  void OnNode(const Node& node, decltype(Call::kernel) kernel, const std::vector<int>& more = {},
              Layout layout = Layout::kRows);

  // What a profile calls the next calls. The first of them gets the flops.
  void Label(std::string name, double flops) { label_ = {std::move(name), flops}; }
  // After a node's calls. It brings those results that need it into the layout of the graph.
  void EndNode(const Node& node);

  // The calls from here on can run apart from those before.
  void BeginBackward();

  std::unique_ptr<CpuProgram> Finish() &&;

 private:
  // One with a sample_pitch is a view of another.
  struct Buffer {
    Place place;
    int64_t size = 0;
    int base = kNoBuffer;
    size_t first_loop = 0;  // Counted from one.
  };

  struct Naming {
    std::string name;
    double flops = 0;
  };

  struct Deferred {
    Naming label;
    int64_t granule = 1;
    Recipe recipe;
  };

  // Slices that a loop makes for itself.
  struct Staged {
    size_t loop = 0;
    Turns turns;
    int slices = kNoBuffer;
  };

  template <typename Kernel, size_t... kIndex>
  static Call Bind(Kernel kernel, std::index_sequence<kIndex...> /*indices*/,
                   std::vector<int> buffers) {
    static_assert(sizeof...(kIndex) <= kMaxBuffersACall);
    return {[kernel = std::move(kernel)](const Context& context, const Elements* located) {
              kernel(context, located[kIndex]...);
            },
            std::move(buffers)};
  }

  bool IsWhole(const Turns& turns) const { return turns.width >= samples() && turns.bands.empty(); }
  int AddBuffer(Place place, int64_t size);
  int View(int buffer, int64_t sample_pitch, std::vector<Range> bands = {});
  int Slices(int buffer, const Turns& turns);
  void Compute(const Deferred& deferred, const Turns& turns, int slices);
  void Convert(ValueId id, const Turns& turns, int from, int to);
  // The first of the present loop's buffers that is `base` or a view of it, and meets `condition`.
  template <typename Condition>
  int FindInLoop(int base, const Condition& condition) const;
  bool MustWait(int buffer) const;
  void Append(const Turns& turns, Call call);

  const Graph& graph_;
  int64_t lanes_;
  std::unique_ptr<CpuProgram> program_ = std::make_unique<CpuProgram>();
  std::vector<Segment>& segments_ = program_->segments;
  std::vector<Buffer> buffers_;
  std::map<std::pair<ValueId, Layout>, int> buffer_of_;
  std::map<ValueId, Layout> written_as_;
  std::map<ValueId, Deferred> deferred_;
  std::map<std::pair<ValueId, Layout>, Staged> staged_;
  std::vector<Range> claimed_sums_;
  int call_scratch_;
  bool backward_ = false;
  Naming label_;
};

}  // namespace ddp::engine::cpu
