// The nodes that generated kernels compute.

#include "worker/engine/backend/cuda/fusion/tiling.h"
#include "worker/engine/backend/cuda/lower/node_lowering.h"

namespace ddp::engine::cuda {
namespace {

using Extent = Fusion::Extent;

Term InverseRoot(Term x, float epsilon) {
  return x.fusion->Number(1) / (x + x.fusion->Number(epsilon)).Call(Fn::kSqrt);
}

Term RowMean(Term x) { return x.RowSum() * (1.0 / static_cast<double>(x.fusion->columns)); }

}  // namespace

Access NodeLowering::PerColumn(const Fusion& fusion, ValueId id, int64_t offset) const {
  return Viewed(id, {{fusion.count / fusion.columns, fusion.columns}, {0, 1}, offset});
}

Access NodeLowering::PerRow(const Fusion& fusion, ValueId id, int64_t offset,
                            int64_t stride) const {
  return Viewed(id, {{fusion.count / fusion.columns, fusion.columns}, {stride, 0}, offset});
}

void NodeLowering::Fill(ValueId id, float number) {
  Fusion fusion("fill", Count(id));
  fusion.Write(All(id), fusion.Number(number));
  program_.AddFusion(fusion);
}

void NodeLowering::Copy(const Access& from, const Access& to) {
  Fusion fusion("copy", from.view.size());
  fusion.Write(to, fusion.Read(from));
  program_.AddFusion(fusion);
}

void NodeLowering::FinishInto(ValueId out, ValueId staged, ValueId bias, bool relu, int64_t area) {
  if (staged == out) return;
  Fusion fusion("epilogue", Count(out));
  Term y = fusion.Read(All(staged));
  if (bias != kNoValue) {
    const Shape shape = {Count(out) / Count(bias) / area, Count(bias), area};
    y = y + fusion.Read(Viewed(bias, {shape, {0, 1, 0}}));
  }
  fusion.Write(All(out), relu ? y.Call(Fn::kRelu) : y);
  program_.AddFusion(fusion);
}

std::unique_ptr<Fusion> NodeLowering::WithColumnSums(Fusion& fusion, std::vector<Term>& terms) {
  const int64_t columns = fusion.columns;
  const int64_t slices = Tiling::SlicesOf(fusion.count / columns, columns);
  auto total = std::make_unique<Fusion>("column_totals", columns, slices);
  total->column_major = true;
  for (Term& term : terms) {
    const ValueId partial = Scratch(slices * columns);
    fusion.Write(All(partial), term, Extent::kColumnSums);
    term = total->Read(Viewed(partial, {{columns, slices}, {1, columns}})).RowSum();
  }
  program_.AddFusion(fusion);
  return total;
}

void NodeLowering::SumColumns(Fusion& fusion, std::vector<Term> terms,
                              const std::vector<ValueId>& sums) {
  const bool at_once = Tiling::SlicesOf(fusion.count / fusion.columns, fusion.columns) == 1;
  const std::unique_ptr<Fusion> total = at_once ? nullptr : WithColumnSums(fusion, terms);
  for (size_t i = 0; i < sums.size(); ++i) {
    if (sums[i] == kNoValue) continue;
    at_once ? fusion.Write(All(sums[i]), terms[i], Extent::kColumnSums)
            : total->Write(PerRow(*total, sums[i]), terms[i], Extent::kRows);
  }
  program_.AddFusion(at_once ? fusion : *total);
}

void NodeLowering::SumColumns(ValueId sums, const Access& matrix, int64_t columns) {
  Fusion fusion("column_sums", matrix.view.size() / columns, columns);
  SumColumns(fusion, {fusion.Read(matrix)}, {sums});
}

absl::Status NodeLowering::Map() {
  Fusion fusion("formula", Count(out_[0]));
  std::vector<Term> operands;
  for (size_t i = 0; i < in_.size(); ++i)
    operands.push_back(fusion.Read(Viewed(in_[i], node_.views[i])));
  const std::vector<Term> results = fusion.Apply(node_.expr, operands);
  for (size_t i = 0; i < out_.size(); ++i) fusion.Write(All(out_[i]), results[i]);
  program_.AddFusion(fusion);
  return absl::OkStatus();
}

absl::Status NodeLowering::Assemble() {
  if (node_.overlapping) Fill(out_[0], 0);
  for (size_t i = 0; i < in_.size(); ++i) {
    const Access target = Viewed(out_[0], node_.targets[i]);
    Fusion fusion("assemble", target.view.size());
    const Term part = fusion.Read(Viewed(in_[i], node_.views[i]));
    fusion.Write(target, node_.overlapping ? fusion.Read(target) + part : part);
    program_.AddFusion(fusion);
  }
  return absl::OkStatus();
}

absl::Status NodeLowering::Softmax() {
  Fusion f("softmax", node_.slab.outer, node_.slab.length);
  const Term x = f.Read(All(in_[0]));
  const Term below = x - x.RowMax();
  const Term power = below.Call(Fn::kExp);
  f.Write(All(out_[0]), node_.logarithm ? below - power.RowSum().Call(Fn::kLog)
                                        : power * (f.Number(1) / power.RowSum()));
  program_.AddFusion(f);
  return absl::OkStatus();
}

absl::Status NodeLowering::SoftmaxGradient() {
  Fusion f("softmax_gradient", node_.slab.outer, node_.slab.length);
  const Term dy = f.Read(All(in_[0]));
  const Term y = f.Read(All(in_[1]));
  const Term dx =
      node_.logarithm ? dy - y.Call(Fn::kExp) * dy.RowSum() : y * (dy - (dy * y).RowSum());
  // Attention zeroes a row that is masked throughout. It is all NaN here, and gets no gradient.
  f.Write(All(out_[0]), y.Call(Fn::kEqual, y).Call(Fn::kWhere, dx, f.Number(0)));
  program_.AddFusion(f);
  return absl::OkStatus();
}

absl::Status NodeLowering::LayerNorm() {
  Fusion f("layer_norm", node_.slab.outer, node_.slab.length);
  const Term x = f.Read(All(in_[0]));
  const Term mean = node_.norm.centered ? RowMean(x) : f.Number(0);
  const Term inverse = InverseRoot(RowMean((x - mean) * (x - mean)), node_.norm.epsilon);
  Term y = (x - mean) * inverse;
  if (in_[1] != kNoValue) y = y * f.Read(PerColumn(f, in_[1]));
  if (in_[2] != kNoValue) y = y + f.Read(PerColumn(f, in_[2]));
  f.Write(All(out_[0]), y);
  f.Write(PerRow(f, out_[1], 0, 2), mean, Extent::kRows);
  f.Write(PerRow(f, out_[1], 1, 2), inverse, Extent::kRows);
  program_.AddFusion(f);
  return absl::OkStatus();
}

absl::Status NodeLowering::LayerNormGradient() {
  const auto inverse = [&](Fusion& f) { return f.Read(PerRow(f, in_[2], 1, 2)); };
  const auto normalized = [&](Fusion& f) {
    const Term x = f.Read(All(in_[1]));
    const Term centered = x - f.Read(PerRow(f, in_[2], 0, 2));
    return centered * inverse(f);
  };
  Fusion f("layer_norm_gradient", node_.slab.outer, node_.slab.length);
  Term scaled = f.Read(All(in_[0]));
  if (in_[3] != kNoValue) scaled = scaled * f.Read(PerColumn(f, in_[3]));
  const Term normal = normalized(f);
  const Term level = node_.norm.centered ? scaled - RowMean(scaled) : scaled;
  f.Write(All(out_[0]), (level - normal * RowMean(scaled * normal)) * inverse(f));
  program_.AddFusion(f);

  Fusion sums("layer_norm_sums", node_.slab.outer, node_.slab.length);
  const Term dy = sums.Read(All(in_[0]));
  SumColumns(sums, {dy * normalized(sums), dy}, {out_[1], out_[2]});
  return absl::OkStatus();
}

absl::Status NodeLowering::BatchNorm() {
  const auto [rows, columns, inner] = node_.slab;
  const ValueId moments = out_[1];
  // Measured from the first row, the squares do not cancel.
  Fusion sums("batch_norm_sums", rows, columns);
  const Term first = sums.Read(PerColumn(sums, in_[0]));
  const Term moved = sums.Read(All(in_[0])) - first;
  std::vector<Term> terms = {moved, moved * moved};
  const std::unique_ptr<Fusion> total = WithColumnSums(sums, terms);

  const auto count = static_cast<double>(rows);
  const Term drift = terms[0] * (1 / count);
  const Term variance = (terms[1] * (1 / count) - drift * drift).Call(Fn::kRelu);
  const Term mean = total->Read(PerRow(*total, in_[0])) + drift;
  const auto store = [&](ValueId id, int64_t offset, Term term) {
    total->Write(PerRow(*total, id, offset), term, Extent::kRows);
  };
  const auto pull = [&](Term target, ValueId running) {
    return (target - total->Read(PerRow(*total, running))) *
           (node_.norm.momentum * static_cast<double>(graph_.samples));
  };
  store(moments, 0, mean);
  store(moments, columns, InverseRoot(variance, node_.norm.epsilon));
  store(out_[2], 0, pull(mean, in_[3]));
  store(out_[3], 0, rows > 1 ? pull(variance * (count / (count - 1)), in_[4]) : total->Number(0));
  program_.AddFusion(*total);

  Fusion f("batch_norm", rows, columns);
  const Term y = Affine(Normalized(f, in_[0], moments), in_[1], in_[2]);
  f.Write(All(out_[0]), node_.relu ? y.Call(Fn::kClamp, f.Number(0), f.Number(node_.ceiling)) : y);
  program_.AddFusion(f);
  return absl::OkStatus();
}

absl::Status NodeLowering::BatchNormGradient() {
  const int64_t rows = node_.slab.outer;
  const int64_t columns = node_.slab.length;
  // dy, where the ReLU let it through.
  const auto passed = [&](Term normal) {
    Fusion& f = *normal.fusion;
    const Term dy = f.Read(All(in_[0]));
    if (!node_.relu) return dy;
    const Term y = Affine(normal, in_[3], in_[4]);
    const Term above = dy.Call(Fn::kGate, y);
    return std::isinf(node_.ceiling) ? above : above.Call(Fn::kGate, f.Number(node_.ceiling) - y);
  };
  Fusion sums("batch_norm_gradient_sums", rows, columns);
  const Term summed = Normalized(sums, in_[1], in_[2]);
  std::vector<Term> terms = {passed(summed) * summed, passed(summed)};
  const std::unique_ptr<Fusion> total = WithColumnSums(sums, terms);
  // Nothing may read the outputs, since other ranks add to them.
  const ValueId means = Scratch(2 * columns);
  for (const int64_t i : {0, 1}) {
    total->Write(PerRow(*total, out_[1 + i]), terms[i], Extent::kRows);
    total->Write(PerRow(*total, means, i * columns), terms[i] * (1 / static_cast<double>(rows)),
                 Extent::kRows);
  }
  program_.AddFusion(*total);
  if (out_[0] == kNoValue) return absl::OkStatus();

  Fusion f("batch_norm_gradient", rows, columns);
  const auto column = [&](ValueId id, int64_t offset) { return f.Read(PerColumn(f, id, offset)); };
  const Term normal = Normalized(f, in_[1], in_[2]);
  const Term common = column(means, columns) + normal * column(means, 0);
  f.Write(All(out_[0]), (passed(normal) - common) * (column(in_[3], 0) * column(in_[2], columns)));
  program_.AddFusion(f);
  return absl::OkStatus();
}

Term NodeLowering::Normalized(Fusion& f, ValueId x, ValueId moments) const {
  return (f.Read(All(x)) - f.Read(PerColumn(f, moments))) *
         f.Read(PerColumn(f, moments, f.columns));
}

Term NodeLowering::Affine(Term x, ValueId scale, ValueId bias) const {
  Fusion& f = *x.fusion;
  return x * f.Read(PerColumn(f, scale)) + f.Read(PerColumn(f, bias));
}

}  // namespace ddp::engine::cuda
