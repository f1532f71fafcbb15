#include "worker/engine/backend/cuda/fusion/fusion_source.h"

#include <algorithm>
#include <bit>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/substitute.h>

#include "common/base/digest.h"
#include "worker/engine/backend/cuda/fusion/tiling.h"

namespace ddp::engine::cuda {

const char* const kFusionPreamble = R"(#include "function.h"
#include "packs.cuh"
using namespace ddp::engine;
using namespace ddp::engine::cuda;
)";

namespace {

using Extent = Fusion::Extent;
using Kind = Fusion::Kind;

// A thread takes `turns` rows, and goes over each once for every level of row sums and once for the
// outputs. Past the matrix's edges it repeats the last elements and drops the results, so that no
// load and no barrier is under a condition.
class SourceWriter {
 public:
  explicit SourceWriter(const Fusion& fusion) : fusion_(fusion), tiling_(Tiling::For(fusion)) {}

  FusedKernel Write() && {
    WriteBody();
    std::string parameters = "const RandomKey* __restrict__ key, unsigned long long piece";
    for (const ValueId value : buffers_) {
      absl::StrAppend(&parameters, fusion_.Writes(value) ? ", " : ", const ", "void* __restrict__ ",
                      Buffer(value));
    }
    const std::string rest = absl::StrCat("(", parameters, ") {\n", text_, "}\n");
    const std::string name = absl::StrCat(
        fusion_.name, "_", Digest().Add(absl::StrCat(tiling_.threads(), rest)).Hex().substr(0, 16));
    return {name, rest, buffers_, static_cast<unsigned>(tiling_.blocks()),
            static_cast<unsigned>(tiling_.threads())};
  }

 private:
  template <typename... Values>
  void Line(absl::string_view form, const Values&... values) {
    absl::SubstituteAndAppend(&text_, form, values...);
    text_ += '\n';
  }

  std::string Buffer(ValueId value) {
    const auto index = std::ranges::find(buffers_, value) - buffers_.begin();
    if (index == std::ssize(buffers_)) buffers_.push_back(value);
    return absl::StrCat("buffer", index);
  }

  void WriteBody() {
    const Tiling& t = tiling_;
    Line(fusion_.column_major ? "const unsigned x = threadIdx.x / $1, y = threadIdx.x % $1;"
                              : "const unsigned x = threadIdx.x % $0, y = threadIdx.x / $0;",
         t.across, t.down);
    Line("const unsigned tile = blockIdx.x % $0, slice = blockIdx.x / $0;", t.tiles);
    ForOutputs(Extent::kColumnSums, [&](size_t i) { Line("Pack<$0> out$1 = {};", t.lanes, i); });
    // A few loads in flight for each thread keep the memory busy.
    const auto large = std::ranges::count_if(
        fusion_.inputs, [](const Access& input) { return !input.view.Repeats(); });
    Line("#pragma unroll $0", fusion_.ReducesRows() || large > 3 ? 1 : large > 1 ? 2 : 4);
    Line("for (unsigned turn = 0; turn < $0; ++turn) {", t.turns);
    Line("const unsigned any_row = (slice * $0 + turn) * $1 + y;", t.turns, t.down);
    Line("const bool in_rows = $0 || any_row < $1;", t.slices * t.turns * t.down == t.rows, t.rows);
    Line("const unsigned row = in_rows ? any_row : $0;", t.rows - 1);
    for (const std::vector<int>& reductions : RowReductionsByLevel()) WriteRowPass(reductions);
    WriteOutputPass();
    Line("}");
    ForOutputs(Extent::kColumnSums, [&](size_t i) {
      const Access& to = fusion_.outputs[i].to;
      Line("out$0 = Reduce<$1, $2, $3>(out$0, Plus());", i, t.threads(), t.across, t.down);
      Line("if (const unsigned column = (tile * $0 + x) * $1; y == 0 && column < $2)", t.across,
           t.lanes, t.columns);
      Line("Store($0, $1, slice * $2 + column, out$3);", Buffer(to.value), to.narrow, t.columns, i);
    });
  }

  template <typename Action>
  void ForOutputs(Extent extent, Action action) const {
    for (size_t i = 0; i < fusion_.outputs.size(); ++i) {
      if (fusion_.outputs[i].extent == extent) action(i);
    }
  }

  std::vector<std::vector<int>> RowReductionsByLevel() const {
    std::vector<std::vector<int>> reductions;
    std::vector<size_t> levels;
    for (const Fusion::Step& step : fusion_.steps) {
      size_t level = 0;
      for (int i = 0; i < step.arity(); ++i) level = std::max(level, levels[step.operands[i]]);
      if (step.ReducesRow()) {
        reductions.resize(std::max(reductions.size(), ++level));
        reductions[level - 1].push_back(static_cast<int>(levels.size()));
      }
      levels.push_back(level);
    }
    return reductions;
  }

  void WriteRowPass(const std::vector<int>& reductions) {
    const auto combine = [&](int step) {
      return fusion_.steps[step].kind == Kind::kRowSum ? "Plus()" : "Larger()";
    };
    std::vector<int> terms;
    for (const int step : reductions) {
      Line("Pack<1> whole$0 = {$1};", step,
           fusion_.steps[step].kind == Kind::kRowSum ? "0" : "__uint_as_float(0xff800000)");
      terms.push_back(fusion_.steps[step].operands[0]);
    }
    OpenTrips();
    OpenLanes(terms);
    for (size_t i = 0; i < terms.size(); ++i)
      Line("if (inside) whole$0[0] = $1(whole$0[0], v$2);", reductions[i], combine(reductions[i]),
           terms[i]);
    Line("}}");
    for (const int step : reductions)
      Line("whole$0 = Reduce<$1, $2, $3>(whole$0, $4);", step, tiling_.threads(),
           fusion_.column_major ? tiling_.down : 1, tiling_.across, combine(step));
  }

  void WriteOutputPass() {
    std::vector<int> results;
    for (const Fusion::Output& output : fusion_.outputs) results.push_back(output.step);
    OpenTrips();
    for (const Extent extent : {Extent::kElements, Extent::kRows})
      ForOutputs(extent, [&](size_t i) { Line("Pack<$0> out$1;", tiling_.lanes, i); });
    OpenLanes(results);
    for (size_t i = 0; i < results.size(); ++i) {
      Line(fusion_.outputs[i].extent == Extent::kColumnSums ? "out$0[k] += inside ? v$1 : 0;"
                                                            : "out$0[k] = v$1;",
           i, results[i]);
    }
    Line("}");
    ForOutputs(Extent::kElements, [&](size_t i) {
      const Access& to = fusion_.outputs[i].to;
      Line(IsAligned(to.view) ? "if (inside) Store($0, $1, $2, out$4);"
                              : "for (int k = 0; inside && k < $5; ++k) "
                                "Store<1>($0, $1, $3, {out$4[k]});",
           Buffer(to.value), to.narrow, Index(to.view, "column"), Index(to.view, "(column + k)"), i,
           tiling_.lanes);
    });
    ForOutputs(Extent::kRows, [&](size_t i) {
      const Access& to = fusion_.outputs[i].to;
      Line("if (in_rows && any_column == 0) Store<1>($0, $1, $2, {out$3[0]});", Buffer(to.value),
           to.narrow, Index(to.view, "0u"), i);
    });
    Line("}");
  }

  void OpenTrips() {
    const Tiling& t = tiling_;
    Line("#pragma unroll $0", t.lanes == 1 ? 8 : 2);
    Line("for (unsigned trip = 0; trip < $0; ++trip) {", t.trips);
    Line("const unsigned any_column = ((tile + trip) * $0 + x) * $1;", t.across, t.lanes);
    Line("const bool in_columns = $0 || any_column < $1;",
         t.tiles * t.trips * t.across * t.lanes == t.columns, t.columns);
    Line("const bool inside = in_rows && in_columns;");
    Line("const unsigned column = in_columns ? any_column : $0;", t.columns - t.lanes);
  }

  // Leaves a loop over the lanes open, in which v<step> is known for each of `wanted`.
  void OpenLanes(const std::vector<int>& wanted) {
    const std::vector<Fusion::Step>& steps = fusion_.steps;
    std::vector<bool> needed(steps.size());
    for (const int step : wanted) needed[step] = true;
    for (size_t index = steps.size(); index-- > 0;) {
      const Fusion::Step& step = steps[index];
      if (!needed[index] || step.ReducesRow()) continue;
      for (int i = 0; i < step.arity(); ++i) needed[step.operands[i]] = true;
      if (!step.Is(Fn::kInput) || !IsAligned(fusion_.inputs[step.tag].view)) continue;
      const Access& from = fusion_.inputs[step.tag];
      Line("const auto in$0 = Load<$1>($2, $3, $4);", step.tag, tiling_.lanes, Buffer(from.value),
           from.narrow, Index(from.view, "column"));
    }
    Line("#pragma unroll");
    Line("for (int k = 0; k < $0; ++k) {", tiling_.lanes);
    for (size_t index = 0; index < steps.size(); ++index) {
      if (needed[index]) Line("const float v$0 = $1;", index, Expression(index));
    }
  }

  std::string Expression(size_t index) {
    const Fusion::Step& step = fusion_.steps[index];
    if (step.ReducesRow()) return absl::Substitute("whole$0[0]", index);
    if (step.kind == Kind::kRound)
      return absl::Substitute("RoundToBfloat16(v$0)", step.operands[0]);
    if (step.fn == Fn::kConstant)
      return absl::Substitute("__uint_as_float($0u)", std::bit_cast<uint32_t>(step.constant));
    if (step.fn == Fn::kRandom) {
      return absl::Substitute("key->With(piece).With($0u).Uniform(row * $1u + column + k)",
                              static_cast<uint32_t>(step.tag), tiling_.columns);
    }
    if (step.fn == Fn::kInput) {
      const Access& from = fusion_.inputs[step.tag];
      if (IsAligned(from.view)) return absl::Substitute("in$0[k]", step.tag);
      const bool shared =
          from.view.strides.back() == 0 && from.view.shape.back() % tiling_.lanes == 0;
      return absl::Substitute("Load<1>($0, $1, $2)[0]", Buffer(from.value), from.narrow,
                              Index(from.view, shared ? "column" : "(column + k)"));
    }
    std::string call = absl::StrCat("Evaluate<float>(Fn(", static_cast<int>(step.fn), ")");
    for (int i = 0; i < 3; ++i)
      absl::StrAppend(&call, i < step.arity() ? absl::StrCat(", v", step.operands[i]) : ", 0");
    return call + ")";
  }

  // Whether each pack's lanes are neighbours in memory, and begin at a multiple of their number.
  bool IsAligned(const Strided& view) const {
    const auto divides = [&](int64_t count) { return count % tiling_.lanes == 0; };
    return tiling_.lanes == 1 ||
           (view.strides.back() == 1 && divides(view.shape.back()) && divides(view.offset) &&
            std::all_of(view.strides.begin(), view.strides.end() - 1, divides));
  }

  // Where it can, a term names only the row or only the column, so that it leaves the other's loop.
  std::string Index(const Strided& view, absl::string_view column) const {
    const int64_t columns = tiling_.columns;
    std::string sum = absl::StrCat(view.offset, "u");
    int64_t inner = 1;
    for (int64_t axis = view.rank() - 1; axis >= 0; inner *= view.shape[axis--]) {
      if (view.strides[axis] == 0) continue;
      const std::string position =
          inner % columns == 0 ? absl::Substitute("row / $0u", inner / columns)
          : columns % (inner * view.shape[axis]) == 0
              ? absl::Substitute("$0 / $1u", column, inner)
              : absl::Substitute("(row * $0u + $1) / $2u", columns, column, inner);
      const bool wraps = axis > 0 && inner * view.shape[axis] != columns;
      absl::SubstituteAndAppend(&sum, wraps ? " + $0 % $1u * $2u" : " + $0 * $2u", position,
                                view.shape[axis], static_cast<uint32_t>(view.strides[axis]));
    }
    return sum;
  }

  const Fusion& fusion_;
  const Tiling tiling_;
  std::vector<ValueId> buffers_;
  std::string text_;
};

}  // namespace

FusedKernel SourceOf(const Fusion& fusion) { return SourceWriter(fusion).Write(); }

}  // namespace ddp::engine::cuda
