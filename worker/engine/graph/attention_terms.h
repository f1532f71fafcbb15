#pragma once

#include "worker/engine/graph/tensor.h"

// cuDNN's attention takes no formulas, but a bias and a rate of dropout. These say which formulas
// amount to that.
namespace ddp::engine {

struct ShareTerms {
  float keep = 1;  // The chance of each share, which is then divided by it.
  int random_stream = 0;
  bool zeroes_nan = false;
};
std::optional<ShareTerms> TermsOfShares(const FusedExpr& formula);

struct ScoreTerms {
  double scale = 1;
  Tensor bias = 0;
};
// `masks` are the formula's inputs from 1 on. It may leave unused nodes behind.
std::optional<ScoreTerms> TermsOfScores(const FusedExpr& formula, const std::vector<Tensor>& masks);

// A bias that is safe in bfloat16 and in cuDNN's backward pass: each row's largest entry is 0.
//
// A mask may hide a row whole. If its entries are finite, they swallow the scores, and PyTorch
// gives the largest of them equal shares. Otherwise it gives NaN. The factors restore that.
struct LevelBias {
  LevelBias(const Tensor& given, bool zeroes_nan);

  Tensor bias;
  std::optional<Tensor> for_queries, for_results;  // Empty if all are 1.
};

}  // namespace ddp::engine
