#include "worker/engine/backend/cuda/fusion/fusion.h"

#include <algorithm>
#include <bit>

#include "worker/engine/backend/cuda/fusion/tiling.h"

namespace ddp::engine::cuda {
namespace {

// Beyond these, a kernel would run out of registers.
constexpr size_t kMaxAccesses = 16;
constexpr size_t kMaxSteps = 96;
constexpr int64_t kMaxColumnSums = 4;

}  // namespace

Term Term::Call(Fn fn, Term b, Term c) const { return fusion->Add({{fn, {step, b.step, c.step}}}); }
Term Term::operator*(double b) const { return *this * fusion->Number(b); }
Term Term::RowSum() const { return fusion->Add({{.operands = {step}}, Fusion::Kind::kRowSum}); }
Term Term::RowMax() const { return fusion->Add({{.operands = {step}}, Fusion::Kind::kRowMax}); }

Term Fusion::Add(Step step) {
  std::fill(step.operands.begin() + step.arity(), step.operands.end(), 0);
  const auto same = std::ranges::find_if(steps, [&](const Step& other) {
    return other.kind == step.kind && other.fn == step.fn && other.operands == step.operands &&
           other.tag == step.tag &&
           std::bit_cast<uint32_t>(other.constant) == std::bit_cast<uint32_t>(step.constant);
  });
  const auto index = static_cast<int>(same - steps.begin());
  if (same == steps.end()) steps.push_back(step);
  return {this, index};
}

Term Fusion::Read(Access from) {
  from.view = Coalesced({from.view})[0];
  const auto index = static_cast<int>(std::ranges::find(inputs, from) - inputs.begin());
  if (index == std::ssize(inputs)) inputs.push_back(from);
  return Add({{.fn = Fn::kInput, .tag = index}});
}

Term Fusion::Number(double value) { return Add({{.constant = static_cast<float>(value)}}); }

std::vector<Term> Fusion::Apply(const FusedExpr& expr, const std::vector<Term>& operands) {
  std::vector<Term> moved;
  for (FusedExpr::Step step : expr.steps) {
    for (int i = 0; i < OperandsOf(step.fn); ++i) step.operands[i] = moved[step.operands[i]].step;
    moved.push_back(step.fn == Fn::kInput ? operands[step.tag] : Add({step}));
  }
  std::vector<Term> results;
  for (const int result : expr.results) results.push_back(moved[result]);
  return results;
}

void Fusion::Write(Access to, Term term, Extent extent) {
  to.view = Coalesced({to.view})[0];
  outputs.push_back({to, term.step, extent});
}

bool Fusion::ReducesRows() const { return std::ranges::any_of(steps, &Step::ReducesRow); }

bool Fusion::SumsColumns() const {
  return std::ranges::count(outputs, Extent::kColumnSums, &Output::extent) > 0;
}

bool Fusion::Reads(ValueId value) const {
  return std::ranges::count(inputs, value, &Access::value) > 0;
}

bool Fusion::Writes(ValueId value) const {
  return std::ranges::any_of(outputs, [&](const Output& out) { return out.to.value == value; });
}

int Fusion::Copy(const Fusion& other, int index, const std::vector<int>& moved) {
  Step step = other.steps[index];
  if (step.Is(Fn::kInput)) return Read(other.inputs[step.tag]).step;
  for (int i = 0; i < step.arity(); ++i) step.operands[i] = moved[step.operands[i]];
  return Add(step).step;
}

std::optional<Fusion> Fusion::MergedWith(const Fusion& next) const {
  if (count != next.count || column_major || next.column_major ||
      (columns != 0 && next.columns != 0 && columns != next.columns))
    return std::nullopt;
  Fusion merged = *this;
  merged.columns = std::max(columns, next.columns);
  bool spares_a_pass = false;
  std::vector<int> moved;
  for (const Step& step : next.steps) {
    const Access* from = step.Is(Fn::kInput) ? &next.inputs[step.tag] : nullptr;
    if (from == nullptr || !Writes(from->value)) {
      spares_a_pass |=
          from != nullptr && !from->view.Repeats() && std::ranges::count(inputs, *from);
      moved.push_back(merged.Copy(next, static_cast<int>(moved.size()), moved));
      continue;
    }
    // It stays in a register, rounded as if it had been stored.
    const auto source = std::ranges::find(outputs, *from, &Output::to);
    if (source == outputs.end() || source->extent != Extent::kElements) return std::nullopt;
    moved.push_back(from->narrow ? merged.Add({{.operands = {source->step}}, Kind::kRound}).step
                                 : source->step);
    spares_a_pass = true;
  }
  for (const Output& output : next.outputs) {
    if (Reads(output.to.value) || Writes(output.to.value)) return std::nullopt;
    merged.outputs.push_back({output.to, moved[output.step], output.extent});
  }
  const int64_t sums = std::ranges::count(merged.outputs, Extent::kColumnSums, &Output::extent);
  if (!spares_a_pass || merged.inputs.size() + merged.outputs.size() > kMaxAccesses ||
      merged.steps.size() > kMaxSteps || sums > kMaxColumnSums ||
      (sums > 0 && merged.ReducesRows() && !Tiling::SumsBothWays(merged.columns)))
    return std::nullopt;
  return merged;
}

void Fusion::Prune() {
  std::vector<bool> live(steps.size());
  for (const Output& output : outputs) live[output.step] = true;
  for (size_t index = steps.size(); index-- > 0;) {
    for (int i = 0; live[index] && i < steps[index].arity(); ++i)
      live[steps[index].operands[i]] = true;
  }
  const Fusion whole = *this;
  inputs.clear();
  steps.clear();
  std::vector<int> moved(live.size(), -1);
  for (int index = 0; index < std::ssize(live); ++index) {
    if (live[index]) moved[index] = Copy(whole, index, moved);
  }
  for (Output& output : outputs) output.step = moved[output.step];
}

}  // namespace ddp::engine::cuda
