#include "coordinator/core/restart_policy.h"

#include <algorithm>

#include "common/job/job_check.h"

namespace ddp::coordinator {

// Like torchrun, we do not assume that a script can be started again, unless it has a world_size
// or a stall_timeout.
int MaxRestarts(const v1::Job& job) {
  if (job.spec().has_max_restarts()) return job.spec().max_restarts();
  return RestartsAll(job) && !HasFixedRanks(job.spec()) && !job.spec().has_stall_timeout()
             ? 0
             : kUsualRestarts;
}

void RestartPolicy::OnProgress(int64_t step) {
  if (step <= furthest_step_) return;
  furthest_step_ = step;
  crashes_.clear();
  setbacks_ = 0;
  first_cause_.clear();
}

bool RestartPolicy::CountCrash(const v1::Job& job, const std::string& worker,
                               const std::string& cause) {
  if (first_cause_.empty()) first_cause_ = cause;
  return ++crashes_[worker] > MaxRestarts(job);
}

bool RestartPolicy::CountRestartOfAll(const v1::Job& job, const std::string& cause) {
  if (first_cause_.empty()) first_cause_ = cause;
  return ++restarts_ > MaxRestarts(job);
}

bool RestartPolicy::CountSetback(const v1::Job& job) {
  constexpr int kFewestAllowed = 5;
  return ++setbacks_ > std::max(kFewestAllowed, MaxRestarts(job));
}

// Progress between them does not excuse disputes, so one that always recurs ends the job.
void RestartPolicy::OnDispute(bool named_a_culprit) {
  undecided_disputes_ = named_a_culprit ? 0 : undecided_disputes_ + 1;
  setbacks_ = std::max(undecided_disputes_ - 1, 0);
}

void RestartPolicy::Bar(const std::string& worker, const std::string& cause) {
  barred_.insert(worker);
  if (barred_for_.empty()) barred_for_ = cause;
}

}  // namespace ddp::coordinator
