#pragma once

#include <vector>

#include "coordinator/core/job.h"

namespace ddp::coordinator {

// A worker that may be given work, and the job that it has now.
struct Offer {
  WorkerInfo* info = nullptr;
  Job** job = nullptr;
};

// Shares workers out among `jobs`, which are in the order of submission: first every job's
// minimum, by priority, and then what is left over to the elastic ones. Within a priority, the
// owner with the fewest workers comes first, and of two such, the one whose `last_served` is
// earlier.
void ScheduleJobs(std::vector<Job*> jobs, const std::vector<Offer>& offers,
                  std::map<std::string, Seconds>& last_served, EventContext& context);

}  // namespace ddp::coordinator
