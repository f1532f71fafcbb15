#pragma once

#include <optional>
#include <string>

#include "ddp/v1/job.pb.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp {

inline constexpr int kMaxWorkers = 4096;
inline constexpr int kUsualRestarts = 3;
inline constexpr int64_t kMaxMicroBatches = 65536;

struct JobProblem {
  std::string key;      // Such as "optimizer.lr".
  std::string message;  // Names the key and the fix.
};

// Fills in defaults, brings choices to one spelling ("SGD" becomes "sgd"), and returns the first
// problem. It opens no file: the files are the workers' to check.
std::optional<JobProblem> CheckJob(v1::JobSpec& spec);

inline bool IsFinal(v1::Job::State state) {
  return state == v1::Job::succeeded || state == v1::Job::failed || state == v1::Job::cancelled;
}

// Whether a command has a fixed number of processes, which its workers share out.
inline bool HasFixedRanks(const v1::JobSpec& spec) {
  return spec.world_size() > 0 && !spec.exact();
}

// Whether every worker is sure to hold all of the weights and the optimizer's state.
inline bool HasWholeReplicas(const v1::JobSpec& spec) {
  return spec.strategy() == "ddp" && !spec.shard_optimizer();
}

// A strategy's stored name, for the other one that it may be called by.
std::string WithoutStrategyAlias(const std::string& strategy);

// Lower case without separators, so that "global_batch", "Global-Batch" and "globalBatch" match.
std::string FoldSpelling(const std::string& word);

}  // namespace ddp
