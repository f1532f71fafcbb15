#pragma once

#include <map>
#include <set>
#include <string>

#include "ddp/v1/job.pb.h"

namespace ddp::coordinator {

// Whether the job's command knows nothing of us, and so must start over in each generation.
inline bool RestartsAll(const v1::Job& job) {
  return !job.spec().command().empty() && !job.attached();
}

int MaxRestarts(const v1::Job& job);

// Counts a job's failures, and says when to give up on a worker or on the job. Progress forgives
// crashes and setbacks.
class RestartPolicy {
 public:
  void OnProgress(int64_t step);

  // Each of these returns whether it was one too many.
  bool CountCrash(const v1::Job& job, const std::string& worker, const std::string& cause);
  bool CountRestartOfAll(const v1::Job& job, const std::string& cause);
  // The generation ended although nobody died.
  bool CountSetback(const v1::Job& job);

  // Call it before counting the dispute's setback.
  void OnDispute(bool named_a_culprit);
  // It takes a third worker to settle a dispute between two.
  bool needs_a_judge() const { return undecided_disputes_ > 0; }

  int restarts() const { return restarts_; }
  // Of the failures since the job last got further.
  const std::string& first_cause() const { return first_cause_; }

  void Bar(const std::string& worker, const std::string& cause);
  bool IsBarred(const std::string& worker) const { return barred_.contains(worker); }
  // Why it first gave up on a worker. Empty if it has not.
  const std::string& barred_for() const { return barred_for_; }

 private:
  int64_t furthest_step_ = 0;
  std::map<std::string, int> crashes_;
  int setbacks_ = 0;
  int restarts_ = 0;
  int undecided_disputes_ = 0;
  std::string first_cause_;
  std::set<std::string> barred_;
  std::string barred_for_;
};

}  // namespace ddp::coordinator
