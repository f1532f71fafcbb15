#pragma once

#include <string>

#include <absl/strings/str_format.h>

#include "ddp/v1/job.pb.h"

namespace ddp {

// "accuracy 89.01%, top-5 99.80%, loss 0.3120"
inline std::string DescribeEvaluation(const v1::Evaluation& scores, const v1::JobSpec& spec) {
  std::string text;
  if (scores.has_accuracy())
    absl::StrAppendFormat(&text, "accuracy %.2f%%, ", 100 * scores.accuracy());
  if (scores.has_top_k() && scores.top_k() > 1)
    absl::StrAppendFormat(&text, "top-%d %.2f%%, ", scores.top_k(), 100 * scores.top_k_accuracy());
  absl::StrAppendFormat(&text, "loss %.4f", scores.loss());
  if (scores.has_perplexity() && spec.data().has_tokens())
    absl::StrAppendFormat(&text, ", perplexity %.2f", scores.perplexity());
  return text;
}

}  // namespace ddp
