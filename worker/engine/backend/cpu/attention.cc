#include "worker/engine/backend/cpu/attention.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "worker/engine/backend/cpu/kernels/loss.h"
#include "worker/engine/backend/cpu/kernels/moves.h"
#include "worker/engine/backend/cpu/kernels/small_gemm.h"
#include "worker/engine/backend/cpu/kernels/vector_unit.h"

namespace ddp::engine::cpu {
namespace {

constexpr int64_t kQueriesAtOnce = 48;

enum Operand { kQueries, kKeys, kValues, kResult, kResultGradient };

struct Matrix {
  Elements row(int64_t index) const { return first + index * pitch; }
  Matrix From(int64_t index) const { return {row(index), pitch}; }

  Elements first;
  int64_t pitch = 0;
};

// What one head needs besides its operands. Rows hold whole vectors.
struct Scratch {
  Scratch(const Node& node, float* memory) {
    const int64_t keys = node.views[kKeys].shape[2];
    const int64_t size = std::max(node.views[kKeys].shape[3], node.views[kValues].shape[3]);
    const auto take = [&](int64_t height, int64_t columns) {
      // An odd number of cache lines, or a column would fall into one set of the cache.
      const int64_t pitch = (DivideUp(columns, kWidestLanes) | 1) * kWidestLanes;
      const int64_t offset = std::exchange(floats, floats + height * pitch);
      return Matrix{memory == nullptr ? nullptr : memory + offset, pitch};
    };
    for (Matrix* each : {&keys_across, &values_across}) *each = take(size, keys);
    for (Matrix* each : {&rows, &key_sums, &value_sums}) *each = take(keys, size);
    for (Matrix* each : {&block, &other_block}) *each = take(kQueriesAtOnce, size);
    for (Matrix* each : {&scores, &slopes}) *each = take(kQueriesAtOnce, keys);
    // A formula's gradient needs both its input and its result.
    masked = node.on_scores.steps.empty() ? scores : take(kQueriesAtOnce, keys);
    shares = node.on_scores.steps.empty() ? scores : take(kQueriesAtOnce, keys);
    dropped = node.on_shares.steps.empty() ? shares : take(kQueriesAtOnce, keys);
    spare = take(2, keys);
  }

  int64_t floats = 0;
  Matrix keys_across, values_across, rows, key_sums, value_sums, block, other_block;
  Matrix scores, masked, shares, dropped, slopes, spare;
};

void CopyRows(Matrix from, int64_t rows, int64_t columns, Matrix to) {
  ConvertRows(from.first, from.pitch, rows, columns, to.first, to.pitch);
}

void Clear(Matrix matrix, int64_t row, Range columns) {
  std::fill_n(static_cast<float*>(matrix.row(row)) + columns.first, columns.size(), 0.0F);
}

}  // namespace

class Attention::Head {
 public:
  Head(const Attention& attention, RandomKey key, const Elements* buffers, int64_t number)
      : attention_(attention),
        node_(attention.node_),
        key_(key),
        buffers_(buffers),
        number_(number),
        queries_(node_.views[kQueries].shape[2]),
        keys_(node_.views[kKeys].shape[2]),
        key_size_(node_.views[kKeys].shape[3]),
        value_size_(node_.views[kValues].shape[3]),
        own_(node_, buffers[node_.inputs.size() + node_.outputs.size()]) {}

  void Forward() {
    Stage(kKeys, own_.keys_across);
    CopyRows(Input(kValues), keys_, value_size_, own_.rows);
    while (NextBlock()) {
      CopyRows(Input(kQueries).From(block_.first), block_.size(), key_size_, own_.other_block);
      ByQuery(ComputeShares(own_.other_block), own_.rows, value_size_, 1);
      CopyRows(own_.block, block_.size(), value_size_, Output(0).From(block_.first));
    }
  }

  void Backward() {
    const float scale = node_.attention.scale;
    Stage(kValues, own_.values_across);
    Stage(kKeys, own_.keys_across);
    // The heads of a group add to the same sums.
    for (const Matrix& sums : {own_.key_sums, own_.value_sums}) {
      if (number_ % group() == 0) Clear(sums, 0, {0, keys_ * sums.pitch});
    }
    while (NextBlock()) {
      const Matrix queries = own_.other_block;
      const Matrix given = own_.block;
      CopyRows(Input(kQueries).From(block_.first), block_.size(), key_size_, queries);
      CopyRows(Input(kResultGradient).From(block_.first), block_.size(), value_size_, given);
      AddByKey(ComputeShares(queries), given, value_size_, 1, own_.value_sums);
      Compare(given, own_.values_across, value_size_, 1, own_.slopes);
      for (int64_t i = 0; i < block_.size(); ++i) BackToScores(i);
      AddByKey(own_.slopes, queries, key_size_, scale, own_.key_sums);
      ByQuery(own_.slopes, own_.rows, key_size_, scale);
      CopyRows(own_.block, block_.size(), key_size_, Output(kQueries).From(block_.first));
    }
    if ((number_ + 1) % group() != 0) return;
    CopyRows(own_.key_sums, keys_, key_size_, Output(kKeys));
    CopyRows(own_.value_sums, keys_, value_size_, Output(kValues));
  }

 private:
  // How many heads share their keys and values.
  int64_t group() const { return node_.views[kQueries].shape[1] / node_.views[kKeys].shape[1]; }

  Matrix PartOf(Elements buffer, const Strided& view) const {
    const int64_t heads = node_.views[kQueries].shape[1];
    const int64_t head = number_ % heads / (heads / view.shape[1]);
    return {buffer + (view.offset + number_ / heads * view.strides[0] + head * view.strides[1]),
            view.strides[2]};
  }
  Matrix Input(Operand operand) const { return PartOf(buffers_[operand], node_.views[operand]); }
  Matrix Output(int index) const {
    const int place = node_.outputs[index] == kNoValue ? 0 : index;
    return PartOf(buffers_[node_.inputs.size() + place], node_.targets[index]);
  }

  // Copies the keys or the values to `own_.rows`, and their transpose to `across`.
  void Stage(Operand operand, Matrix across) const {
    const int64_t size = node_.views[operand].shape[3];
    CopyRows(Input(operand), keys_, size, own_.rows);
    TransposeMatrix(own_.rows.first, own_.rows.pitch, keys_, size, across.first, across.pitch);
  }

  bool NextBlock() {
    block_ = {block_.end, std::min(block_.end + kQueriesAtOnce, queries_)};
    return !block_.empty();
  }
  // How many keys a row of the block sees, and how many its last one does.
  int64_t SeenBy(int64_t i) const { return node_.attention.causal ? block_.first + i + 1 : keys_; }
  int64_t seen() const { return SeenBy(block_.size() - 1); }

  // The three products, with a row of `weights` for each query and a column for each key.
  void Compare(Matrix rows, Matrix across, int64_t size, float scale, Matrix weights) const {
    Multiply({block_.size(), seen(), size, rows.first, rows.pitch, 1, across.first, across.pitch,
              weights.first, weights.pitch, scale});
  }
  void ByQuery(Matrix weights, Matrix rows, int64_t size, float scale) const {
    Multiply({block_.size(), size, seen(), weights.first, weights.pitch, 1, rows.first, rows.pitch,
              own_.block.first, own_.block.pitch, scale});
  }
  void AddByKey(Matrix weights, Matrix rows, int64_t size, float scale, Matrix sums) const {
    Multiply({seen(), size, block_.size(), weights.first, 1, weights.pitch, rows.first, rows.pitch,
              sums.first, sums.pitch, scale, true});
  }

  // `rows` are the formula's own input and, for a gradient, its result and that one's gradient.
  void Apply(const RowFormula& formula, int64_t i, std::array<Elements, 3> rows,
             Elements out) const {
    const int masks = static_cast<int>(node_.inputs.size()) - attention_.first_mask_;
    Elements pointers[kMaxExprInputs + 1];
    Elements* next = pointers;
    for (const int input : formula.inputs) {
      *next++ = input == 0      ? rows[0]
                : input > masks ? rows[input - masks]
                                : buffers_[attention_.first_mask_ + input - 1];
    }
    *next = out;
    const int64_t first = (number_ * queries_ + block_.first + i) * keys_;
    RunMap(formula.plan, {first, first + SeenBy(i)}, key_, pointers);
  }

  // Returns what the values are weighted by.
  Matrix ComputeShares(Matrix queries) const {
    const auto& [before, after] = std::tie(attention_.on_scores_, attention_.on_shares_);
    Compare(queries, own_.keys_across, key_size_, node_.attention.scale, own_.scores);
    for (int64_t i = 0; i < block_.size(); ++i) {
      if (before) Apply(*before, i, {own_.scores.row(i)}, own_.masked.row(i));
      SoftmaxRows({1, SeenBy(i)}, false, own_.masked.row(i), own_.shares.row(i));
      if (after) Apply(*after, i, {own_.shares.row(i)}, own_.dropped.row(i));
      Clear(own_.dropped, i, {SeenBy(i), seen()});
    }
    return own_.dropped;
  }

  // Turns a row of `slopes` from the gradient of the values' weights into that of the scores.
  void BackToScores(int64_t i) const {
    const auto& [before, after] = std::tie(attention_.to_scores_, attention_.to_shares_);
    const Elements slopes = own_.slopes.row(i);
    const Elements of_shares = after ? own_.spare.row(0) : slopes;
    const Elements of_masked = before ? own_.spare.row(1) : slopes;
    if (after) Apply(*after, i, {own_.shares.row(i), own_.dropped.row(i), slopes}, of_shares);
    SoftmaxGradient({1, SeenBy(i)}, false, of_shares, own_.shares.row(i), of_masked);
    if (before) Apply(*before, i, {own_.scores.row(i), own_.masked.row(i), of_masked}, slopes);
    Clear(own_.slopes, i, {SeenBy(i), seen()});
  }

  const Attention& attention_;
  const Node& node_;
  const RandomKey key_;
  const Elements* buffers_;
  const int64_t number_;  // Among all samples' heads.
  const int64_t queries_, keys_, key_size_, value_size_;
  const Scratch own_;
  Range block_;  // Of the queries.
};

Attention::Attention(const Node& node)
    : node_(node),
      backward_(node.op == Op::kAttentionGradient),
      first_mask_(backward_ ? 6 : 3),
      on_scores_(ForRows(node.on_scores, false)),
      on_shares_(ForRows(node.on_shares, false)),
      to_scores_(ForRows(node.on_scores, true)),
      to_shares_(ForRows(node.on_shares, true)) {}

std::optional<Attention::RowFormula> Attention::ForRows(FusedExpr expr, bool gradient) const {
  if (expr.steps.empty()) return std::nullopt;
  const int masks = static_cast<int>(node_.inputs.size()) - first_mask_;
  if (gradient) {
    std::vector<bool> wanted(1 + masks);
    wanted[0] = true;
    expr = GradientOf(expr, wanted);
    expr.results = {expr.results[0] < 0 ? expr.Constant(0) : expr.results[0]};
  }
  const Shape& queries = node_.views[kQueries].shape;
  const Strided one_row = {{Volume(With(queries, 3, 1)), node_.views[kKeys].shape[2]}, {0, 1}};
  const std::vector<int> inputs = expr.Prune();
  std::vector<Strided> views;
  views.reserve(inputs.size());
  for (const int input : inputs)
    views.push_back(input == 0 || input > masks ? one_row : node_.views.end()[input - 1 - masks]);
  return RowFormula{MapPlan(std::move(expr), views), inputs};
}

int64_t Attention::scratch_floats() const { return Scratch(node_, nullptr).floats; }

void Attention::Run(RandomKey key, const Elements* buffers) const {
  const Shape& shape = node_.views[kQueries].shape;
  for (int64_t number = 0; number < shape[0] * shape[1]; ++number) {
    Head head(*this, key, buffers, number);
    backward_ ? head.Backward() : head.Forward();
  }
}

}  // namespace ddp::engine::cpu
