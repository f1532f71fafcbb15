#include <cmath>
#include <random>

#include <gtest/gtest.h>

#include "worker/engine/graph/elementary.h"
#include "worker/engine/graph/passes.h"

namespace ddp::engine {
namespace {

void ExpectAsInTheCLibrary(Fn fn, double a, double b) {
  const double expected = Evaluate(fn, a, b, 0.0);
  const double actual = EvaluatePortably(fn, a, b, 0);
  const double floor = fn == Fn::kSin || fn == Fn::kCos ? 2e-15 : 1e-300;
  EXPECT_TRUE(std::isnan(expected) ? std::isnan(actual)
              : std::isinf(expected)
                  ? actual == expected
                  : std::abs(actual - expected) <= 3e-13 * std::abs(expected) + floor)
      << "function " << static_cast<int>(fn) << " of " << a << " and " << b << " is " << actual;
}

TEST(ElementaryTest, AgreesWithTheCLibrary) {
  const std::vector<double> edges = {0,       -0.0,     1,        -1,        2,  -3,
                                     0.5,     -0.5,     65,       -65,       66, 0x1p-140,
                                     0x1p127, -0x1p127, INFINITY, -INFINITY, NAN};
  std::mt19937 random(1);
  const auto draw = [&](int octaves) {
    return std::ldexp(std::uniform_real_distribution<float>(-1, 1)(random),
                      std::uniform_int_distribution(-octaves, octaves)(random));
  };
  for (const Fn fn : {Fn::kExp, Fn::kLog, Fn::kLog1p, Fn::kTanh, Fn::kErf, Fn::kSigmoid, Fn::kSin,
                      Fn::kCos, Fn::kPow}) {
    for (const double a : edges) {
      for (const double b : edges) ExpectAsInTheCLibrary(fn, a, b);
    }
    for (int i = 0; i < 20'000 && !HasFailure(); ++i) {
      const double a = draw(i % 2 == 0 ? 6 : 120);
      ExpectAsInTheCLibrary(fn, a, draw(6));
    }
  }
  EXPECT_EQ(Pow(2, 10), 1024);
}

// x * x + exp(x) * tanh(x), with either side's nodes first.
std::vector<std::vector<int>> WiringOf(bool left_first) {
  Graph graph;
  const Tensor x(graph, graph.AddValue({8, Storage::kWeights}), Strided::Contiguous({8}));
  Tensor left;
  if (left_first) left = x * x;
  const Tensor grown = Apply(Fn::kExp, {x});
  const Tensor right = grown * Apply(Fn::kTanh, {x});
  if (!left_first) left = x * x;
  std::vector<std::vector<int>> wiring = {{OrderCanonically(graph, (left + right).value)}};
  for (const Node& node : graph.nodes) {
    wiring.push_back(node.inputs);
    wiring.push_back({node.outputs[0], static_cast<int>(node.expr.steps.back().fn)});
  }
  return wiring;
}

TEST(CanonicalOrderTest, DoesNotDependOnWhichOperandWasBuiltFirst) {
  EXPECT_EQ(WiringOf(true), WiringOf(false));
}

}  // namespace
}  // namespace ddp::engine
