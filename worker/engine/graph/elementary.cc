#include "worker/engine/graph/elementary.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace ddp::engine {
namespace {

// Each high part is short enough that its product with a count is exact.
constexpr double kLn2High = 0x1.62e42feep-1;
constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
constexpr double kQuarterTurnHigh = 0x1.921fb544p0;
constexpr double kQuarterTurnLow = 0x1.0b4611a626331p-34;

constexpr auto kInverseFactorials = [] {
  std::array<double, 18> all = {};
  double factorial = 1;
  for (size_t n = 0; n < all.size(); factorial *= static_cast<double>(++n)) all[n] = 1 / factorial;
  return all;
}();

// The sum of x^k / (first + k * step)!, as far as `last`.
template <int kFirst, int kStep, int kLast>
double Series(double x) {
  double sum = 0;
  for (int n = kLast; n >= kFirst; n -= kStep) sum = sum * x + kInverseFactorials[n];
  return sum;
}

// For |x| < 0.35.
double SmallExpm1(double x) { return x * Series<1, 1, 13>(x); }

double Log1p(double x) {
  const double sum = 1 + x;
  return sum == 1 || sum == INFINITY ? x : Log(sum) * (x / (sum - 1));
}

double Tanh(double x) {
  const double twice = 2 * std::abs(x);
  const double grown = twice < 0.35 ? SmallExpm1(twice) : Exp(std::min(twice, 50.0)) - 1;
  return std::copysign(grown / (grown + 2), x);
}

// By the series whose terms all have one sign.
double Erf(double x) {
  if (std::abs(x) > 6) return std::copysign(1.0, x);
  double sum = x;
  double term = x;
  for (int n = 3; std::abs(term) > std::abs(sum) * 0x1p-56; n += 2) sum += term *= 2 * x * x / n;
  return 2 * std::numbers::inv_sqrtpi * Exp(-x * x) * sum;
}

// x / (pi / 2) modulo 4, by Payne and Hanek's method: a float times 24 bits of 2 / pi is exact.
double QuarterTurnsOf(float x) {
  constexpr int kTwoOverPi[] = {0xa2f983, 0x6e4e44, 0x1529fc, 0x2757d1, 0xf534dd,
                                0xc0db62, 0x95993c, 0x439041, 0xfe5163};
  double scaled = x;
  double turns = 0;
  for (const int digits : kTwoOverPi)
    turns = std::remainder(turns + std::remainder((scaled *= 0x1p-24) * digits, 4), 4);
  return turns;
}

// sin(x + ahead * pi / 2)
double Sine(double x, int ahead) {
  const bool is_huge = !(std::abs(x) < 0x1p20);
  const double turns = is_huge ? QuarterTurnsOf(static_cast<float>(x)) : x * (2 / std::numbers::pi);
  if (std::isnan(turns)) return turns;
  const double whole = std::rint(turns);
  const double rest = is_huge ? (turns - whole) * (std::numbers::pi / 2)
                              : x - whole * kQuarterTurnHigh - whole * kQuarterTurnLow;
  const int quadrant = (static_cast<int>(whole) + ahead) & 3;
  const double size =
      quadrant % 2 == 0 ? rest * Series<1, 2, 17>(-rest * rest) : Series<0, 2, 16>(-rest * rest);
  return quadrant < 2 ? size : -size;
}

}  // namespace

double Exp(double x) {
  if (std::isnan(x)) return x;
  x = std::clamp(x, -750.0, 750.0);
  const double doublings = std::rint(x * std::numbers::log2e);
  return std::ldexp(1 + SmallExpm1(x - doublings * kLn2High - doublings * kLn2Low),
                    static_cast<int>(doublings));
}

// log(2^n m) = n log 2 + 2 atanh((m - 1) / (m + 1)), with m near 1.
double Log(double x) {
  if (!(x > 0) || x == INFINITY) return x == 0 ? -INFINITY : x > 0 ? x : NAN;
  int doublings = 0;
  double near_one = std::frexp(x, &doublings);
  if (near_one < std::numbers::sqrt2 / 2) near_one *= 2, --doublings;
  const double ratio = (near_one - 1) / (near_one + 1);
  double sum = 0;
  for (const double factor : {2.0 / 21, 2.0 / 19, 2.0 / 17, 2.0 / 15, 2.0 / 13, 2.0 / 11, 2.0 / 9,
                              2.0 / 7, 2.0 / 5, 2.0 / 3, 2.0})
    sum = sum * (ratio * ratio) + factor;
  return doublings * kLn2High + (doublings * kLn2Low + ratio * sum);
}

double Pow(double base, double exponent) {
  const bool is_whole = exponent == std::floor(exponent);
  if (is_whole && std::abs(exponent) <= 64) {  // Exact wherever the result can be.
    double power = 1;
    for (auto left = static_cast<int>(std::abs(exponent)); left > 0; left /= 2, base *= base) {
      if (left % 2 == 1) power *= base;
    }
    return exponent < 0 ? 1 / power : power;
  }
  if (base < 0 && base != -INFINITY && !is_whole) return NAN;
  const double size = std::abs(base) == 1 ? 1 : Exp(exponent * Log(std::abs(base)));
  return std::abs(std::fmod(exponent, 2)) == 1 ? std::copysign(size, base) : size;
}

double Cos(double x) { return Sine(x, 1); }

double EvaluatePortably(Fn fn, double a, double b, double c) {
  // clang-format off
  switch (fn) {
    case Fn::kExp: return Exp(a);
    case Fn::kLog: return Log(a);
    case Fn::kLog1p: return Log1p(a);
    case Fn::kTanh: return Tanh(a);
    case Fn::kErf: return Erf(a);
    case Fn::kSigmoid: return 1 / (1 + Exp(-a));
    case Fn::kSin: return Sine(a, 0);
    case Fn::kCos: return Cos(a);
    case Fn::kPow: return Pow(a, b);
    default: return EvaluateBasic(fn, a, b, c);
  }
  // clang-format on
}

}  // namespace ddp::engine
