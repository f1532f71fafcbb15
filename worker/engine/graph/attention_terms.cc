#include "worker/engine/graph/attention_terms.h"

#include <algorithm>

#include "worker/engine/graph/along_axes.h"
#include "worker/engine/graph/elementary.h"
#include "worker/engine/graph/mask.h"

namespace ddp::engine {
namespace {

// A number, or that many times the share.
struct Multiple {
  double number = 0;
  bool of_share = false;
};

std::optional<Multiple> ApplyToMultiples(const FusedExpr::Step& step,
                                         const std::vector<Multiple>& earlier, bool is_nan) {
  const auto [a, b, c] =
      std::tuple(earlier[step.operands[0]], earlier[step.operands[1]], earlier[step.operands[2]]);
  if (step.fn == Fn::kWhere && !a.of_share) return a.number != 0 ? b : c;
  if (step.fn == Fn::kNotEqual && step.operands[0] == step.operands[1])
    return Multiple{is_nan && a.of_share ? 1.0 : 0.0};
  const int shares = static_cast<int>(
      std::count_if(step.operands.begin(), step.operands.begin() + OperandsOf(step.fn),
                    [&](int each) { return earlier[each].of_share; }));
  const bool scales = shares == 1 && (step.fn == Fn::kMul || (step.fn == Fn::kDiv && a.of_share));
  if (shares > 0 && !scales) return std::nullopt;
  return Multiple{EvaluatePortably(step.fn, a.number, b.number, c.number), scales};
}

// What the formula makes of a share, if its random number is `draw`.
std::optional<Multiple> ResultFor(const FusedExpr& formula, double draw, bool is_nan) {
  std::vector<Multiple> values;
  for (const FusedExpr::Step& step : formula.steps) {
    std::optional<Multiple> value = Multiple{step.fn == Fn::kRandom ? draw : step.constant};
    if (step.fn == Fn::kInput)
      value = step.tag == 0 ? std::optional(Multiple{1, true}) : std::nullopt;
    if (OperandsOf(step.fn) > 0) value = ApplyToMultiples(step, values, is_nan);
    if (!value) return std::nullopt;
    values.push_back(*value);
  }
  return values[formula.results[0]];
}

// A tensor, plus that many times the scores.
struct Affine {
  ScoreTerms terms = {0};
  // The largest number that a mask has put in the place of a score, as it now stands.
  double filling = -INFINITY;

  bool has_scores() const { return terms.scale != 0; }
};

std::optional<double> NumberIn(const Affine& x) {
  const Tensor& bias = x.terms.bias;
  return !x.has_scores() && bias.known && bias.size() == 1 ? std::optional(bias.Numbers()[0])
                                                           : std::nullopt;
}

std::optional<Affine> ApplyToAffines(Fn fn, std::vector<Affine> operands) {
  std::vector<Tensor> biases;
  biases.reserve(operands.size());
  for (const Affine& operand : operands) biases.push_back(operand.terms.bias);
  const auto with_scores = std::ranges::count_if(operands, &Affine::has_scores);
  if (with_scores > 1) return std::nullopt;
  Affine result;
  if (with_scores == 1) {
    const auto place = std::ranges::find_if(operands, &Affine::has_scores) - operands.begin();
    const std::optional<double> other =
        NumberIn(operands[fn == Fn::kWhere && place > 0 ? 3 - place : operands.size() - 1 - place]);
    result = operands[place];
    if (other > 0 && (fn == Fn::kMul || (fn == Fn::kDiv && place == 0))) {
      for (double* each : {&result.terms.scale, &result.filling})
        *each = fn == Fn::kMul ? *each * *other : *each / *other;
    } else if (other && fn == Fn::kWhere && place > 0) {
      result.filling = std::max(result.filling, *other);
    } else if (fn != Fn::kAdd && !(fn == Fn::kSub && place == 0)) {
      return std::nullopt;
    }
  }
  result.terms.bias = Apply(fn, biases).As(Element::kFloat);
  return result;
}

std::optional<Tensor> UnlessAllOnes(const Tensor& factor) {
  const auto is_one = [](double number) { return number == 1; };
  if (factor.known && std::ranges::all_of(WithoutRepeats(factor).Numbers(), is_one))
    return std::nullopt;
  return factor.As(Element::kFloat);
}

}  // namespace

std::optional<ShareTerms> TermsOfShares(const FusedExpr& formula) {
  if (formula.steps.empty()) return ShareTerms();
  ShareTerms terms;
  std::optional<double> threshold;
  for (const FusedExpr::Step& step : formula.steps) {
    for (int i = 0; i < OperandsOf(step.fn); ++i) {
      const FusedExpr::Step& operand = formula.steps[step.operands[i]];
      if (operand.fn != Fn::kRandom) continue;
      if (threshold || (step.fn != Fn::kLess && step.fn != Fn::kLessOrEqual)) return std::nullopt;
      const FusedExpr::Step& other = formula.steps[step.operands[1 - i]];
      if (other.fn != Fn::kConstant || !(other.constant > 0 && other.constant < 1))
        return std::nullopt;
      threshold = other.constant;
      terms.random_stream = operand.tag;
    }
  }
  const std::optional<Multiple> low = ResultFor(formula, 0, false);
  const std::optional<Multiple> high = ResultFor(formula, 1, false);
  if (!low || !high) return std::nullopt;
  const bool keeps_low = low->number != 0;
  const auto [kept, dropped] = keeps_low ? std::pair(*low, *high) : std::pair(*high, *low);
  const double keep = !threshold ? 1 : keeps_low ? *threshold : 1 - *threshold;
  if (!kept.of_share || !(std::abs(kept.number * keep - 1) < 1e-5) ||
      (threshold && dropped.number != 0))
    return std::nullopt;
  terms.keep = static_cast<float>(keep);
  const std::optional<Multiple> of_nan = ResultFor(formula, keeps_low ? 0 : 1, true);
  if (!of_nan || (!of_nan->of_share && of_nan->number != 0)) return std::nullopt;
  terms.zeroes_nan = !of_nan->of_share;
  return terms;
}

std::optional<ScoreTerms> TermsOfScores(const FusedExpr& formula,
                                        const std::vector<Tensor>& masks) {
  std::vector<Affine> values;
  for (const FusedExpr::Step& step : formula.steps) {
    std::vector<Affine> operands(OperandsOf(step.fn));
    for (size_t i = 0; i < operands.size(); ++i) operands[i] = values[step.operands[i]];
    std::optional<Affine> value;
    if (step.fn == Fn::kConstant) value = Affine{{0, step.constant}};
    if (step.fn == Fn::kInput)
      value = step.tag == 0 ? Affine{{1}} : Affine{{0, masks[step.tag - 1]}};
    if (!operands.empty()) value = ApplyToAffines(step.fn, std::move(operands));
    if (!value) return std::nullopt;
    values.push_back(*std::move(value));
  }
  // A bias leaves the scores under a filling, which is the same only if that hides them.
  const Affine& result = values[formula.results[0]];
  return result.has_scores() && result.filling <= kHiddenScore ? std::optional(result.terms)
                                                               : std::nullopt;
}

LevelBias::LevelBias(const Tensor& given, bool zeroes_nan) {
  // It hides any score, and is too small for the kernels' rounding to overflow an exponential.
  constexpr double kFloor = -32768;
  const Tensor largest = Combine(Fn::kMax, given, {given.rank() - 1});
  const Tensor is_largest = Equal(given, largest);
  bias = Where(is_largest, 0, Apply(Fn::kMax, {given - largest, kFloor})).As(Element::kFloat);
  for_queries = UnlessAllOnes(kHiddenScore < largest);
  for_results = UnlessAllOnes(Where(Equal(largest, -INFINITY), zeroes_nan ? 0 : NAN, 1));
}

}  // namespace ddp::engine
