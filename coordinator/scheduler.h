#pragma once

#include <vector>

#include "coordinator/job_run.h"

namespace ddp {

// A worker that may be given work, and the job that it has now.
struct Offer {
  Seat* seat = nullptr;
  JobRun** job = nullptr;
};

// Shares workers out among `jobs`, which are in the order of submission: first every job's
// minimum, by priority, and then what is left over to the elastic ones.
void ScheduleJobs(std::vector<JobRun*> jobs, const std::vector<Offer>& offers, Turn& turn);

}  // namespace ddp
