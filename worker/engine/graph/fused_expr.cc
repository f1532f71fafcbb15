#include "worker/engine/graph/fused_expr.h"

#include <algorithm>
#include <bit>
#include <numbers>

namespace ddp::engine {
namespace {

// A step, with operators that append more.
struct Term {
  Term Call(Fn fn, Term b, Term c) const { return {expr, expr->Add(fn, step, b.step, c.step)}; }
  Term Call(Fn fn, Term b) const { return Call(fn, b, {}); }
  Term Call(Fn fn) const { return Call(fn, {}, {}); }
  Term Number(double value) const { return {expr, expr->Constant(static_cast<float>(value))}; }
  Term operator+(Term b) const { return Call(Fn::kAdd, b); }
  Term operator-(Term b) const { return Call(Fn::kSub, b); }
  Term operator*(Term b) const { return Call(Fn::kMul, b); }
  Term operator/(Term b) const { return Call(Fn::kDiv, b); }
  Term operator<(Term b) const { return Call(Fn::kLess, b); }
  Term operator*(double b) const { return *this * Number(b); }

  FusedExpr* expr = nullptr;
  int step = 0;
};

// What `dy`, the gradient of y = fn(x...), adds to that of x[which]. No formula if nothing.
Term Partial(Fn fn, int which, const std::array<Term, 3>& x, Term y, Term dy) {
  const auto& [a, b, c] = x;
  const Term zero = y.Number(0);
  const Term one = y.Number(1);
  const bool first = which == 0;
  // A tie is shared.
  const auto above = [&](Term low, Term high) {
    return dy * ((low < high) + low.Call(Fn::kLessOrEqual, high)) * 0.5;
  };
  // PyTorch's norms and powers have a gradient of 0 where the formula would give 0 times infinity.
  const auto unless = [&](Term condition, Term term) {
    return condition.Call(Fn::kWhere, zero, term);
  };
  const auto is_zero = [&](Term term) { return term.Call(Fn::kEqual, zero); };
  // clang-format off
  switch (fn) {
    case Fn::kRelu: return dy.Call(Fn::kGate, y);
    case Fn::kAbs: return dy * ((zero < a) - (a < zero));
    case Fn::kSqrt: return unless(is_zero(y), dy / (y + y));
    case Fn::kExp: return dy * y;
    case Fn::kLog: return dy / a;
    case Fn::kLog1p: return dy / (a + one);
    case Fn::kTanh: return dy * (one - y * y);
    case Fn::kErf: return dy * (zero - a * a).Call(Fn::kExp) * (2 * std::numbers::inv_sqrtpi);
    case Fn::kSigmoid: return dy * y * (one - y);
    case Fn::kSin: return dy * a.Call(Fn::kCos);
    case Fn::kCos: return zero - dy * a.Call(Fn::kSin);
    case Fn::kAdd: return dy;
    case Fn::kSub: return first ? dy : zero - dy;
    case Fn::kMul: return dy * x[1 - which];
    case Fn::kDiv: return first ? dy / b : zero - dy / b * y;
    case Fn::kMax: return above(x[1 - which], x[which]);
    case Fn::kMin: return above(x[which], x[1 - which]);
    case Fn::kPow: return first ? unless(is_zero(a) * (b < one), dy * b * a.Call(Fn::kPow, b - one))
                                : unless(is_zero(a), dy * y * a.Call(Fn::kLog));
    case Fn::kSurrogate: return first ? Term() : dy;
    case Fn::kFmod: return first ? dy : zero - dy * (a / b).Call(Fn::kTrunc);
    case Fn::kGate: return first ? dy.Call(Fn::kGate, b) : Term();
    case Fn::kWhere: return first ? Term() : which == 1 ? a.Call(fn, dy, zero) : a.Call(fn, zero, dy);
    case Fn::kClamp: return first ? ((b < y) * (y < c)).Call(Fn::kWhere, dy, zero) : Term();
    default: return {};
  }
  // clang-format on
}

}  // namespace

int FusedExpr::Add(const Step& step) {
  Step added = step;
  std::fill(added.operands.begin() + OperandsOf(step.fn), added.operands.end(), 0);
  const auto same = std::find_if(steps.begin(), steps.end(), [&](const Step& other) {
    return other.fn == added.fn && other.operands == added.operands && other.tag == added.tag &&
           std::bit_cast<uint32_t>(other.constant) == std::bit_cast<uint32_t>(added.constant);
  });
  if (same != steps.end()) return static_cast<int>(same - steps.begin());
  steps.push_back(added);
  return static_cast<int>(steps.size()) - 1;
}

std::vector<int> FusedExpr::Inline(const FusedExpr& other, const std::vector<int>& inputs) {
  std::vector<int> moved;
  for (Step step : other.steps) {
    for (int i = 0; i < OperandsOf(step.fn); ++i) step.operands[i] = moved[step.operands[i]];
    moved.push_back(step.fn == Fn::kInput ? inputs[step.tag] : Add(step));
  }
  return moved;
}

std::vector<int> FusedExpr::Prune() {
  std::vector<bool> live(steps.size());
  for (const int result : results) live[result] = true;
  for (size_t index = steps.size(); index-- > 0;) {
    for (int i = 0; live[index] && i < OperandsOf(steps[index].fn); ++i)
      live[steps[index].operands[i]] = true;
  }
  std::vector<int> inputs;
  std::vector<int> moved(steps.size());
  FusedExpr pruned;
  for (size_t index = 0; index < steps.size(); ++index) {
    if (!live[index]) continue;
    Step step = steps[index];
    for (int& operand : step.operands) operand = moved[operand];
    if (step.fn == Fn::kInput) {
      inputs.push_back(step.tag);
      step.tag = static_cast<int>(inputs.size()) - 1;
    }
    moved[index] = pruned.Add(step);
  }
  for (const int result : results) pruned.results.push_back(moved[result]);
  *this = std::move(pruned);
  return inputs;
}

std::vector<int> FusedExpr::Registers() const {
  const size_t forever = steps.size();
  std::vector<size_t> last_use(steps.size());
  for (size_t index = 0; index < steps.size(); ++index) {
    for (int i = 0; i < OperandsOf(steps[index].fn); ++i)
      last_use[steps[index].operands[i]] = index;
  }
  for (const int result : results) last_use[result] = forever;
  std::vector<size_t> busy_until;
  std::vector<int> registers;
  for (size_t index = 0; index < steps.size(); ++index) {
    const bool lasting = steps[index].fn < Fn::kRandom;
    const auto chosen = lasting ? busy_until.end()
                                : std::find_if(busy_until.begin(), busy_until.end(),
                                               [&](size_t until) { return until <= index; });
    registers.push_back(static_cast<int>(chosen - busy_until.begin()));
    if (chosen == busy_until.end()) busy_until.emplace_back();
    busy_until[registers.back()] = lasting ? forever : last_use[index];
  }
  return registers;
}

FusedExpr GradientOf(const FusedExpr& forward, const std::vector<bool>& wanted) {
  const int count = static_cast<int>(wanted.size());
  FusedExpr gradient;
  std::vector<int> inputs(count);
  for (int i = 0; i < count; ++i) inputs[i] = gradient.Input(i);
  std::vector<int> values = gradient.Inline(forward, inputs);
  const int result = forward.results[0];
  // Where the result will do, as for a ReLU, the inputs need not be kept.
  if (forward.steps[result].fn != Fn::kInput) values[result] = gradient.Input(count);

  std::vector<bool> varies;
  for (const FusedExpr::Step& step : forward.steps) {
    bool any = step.fn == Fn::kInput && wanted[step.tag];
    for (int i = 0; i < OperandsOf(step.fn); ++i) any |= varies[step.operands[i]];
    varies.push_back(any);
  }
  std::vector<Term> sums(forward.steps.size());
  sums[result] = {&gradient, gradient.Input(count + 1)};
  gradient.results.assign(count, -1);
  for (int index = result; index >= 0; --index) {
    const FusedExpr::Step& step = forward.steps[index];
    if (sums[index].expr == nullptr || !varies[index]) continue;
    if (step.fn == Fn::kInput) gradient.results[step.tag] = sums[index].step;
    std::array<Term, 3> operands;
    for (int i = 0; i < 3; ++i) operands[i] = {&gradient, values[step.operands[i]]};
    for (int i = 0; i < OperandsOf(step.fn); ++i) {
      if (!varies[step.operands[i]]) continue;
      const Term part = Partial(step.fn, i, operands, {&gradient, values[index]}, sums[index]);
      Term& sum = sums[step.operands[i]];
      if (part.expr != nullptr) sum = sum.expr == nullptr ? part : sum + part;
    }
  }
  return gradient;
}

}  // namespace ddp::engine
