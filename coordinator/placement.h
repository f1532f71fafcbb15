#pragma once

#include <vector>

#include "coordinator/effects.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp {

// A worker that is attached.
struct Seat {
  ConnectionId connection = 0;
  v1::Hello hello;
};

// The workers that a job would take from `candidates`, in rank order: as many as it may have of
// one fingerprint, on as few hosts as possible, with each host's workers adjacent. If there are
// too few, the largest such set, which the caller must refuse.
std::vector<const Seat*> Place(const v1::JobSpec& spec, const std::vector<const Seat*>& candidates);

// Refuses a placement whose hosts could not reach each other.
absl::Status CheckReachable(const std::vector<const Seat*>& seats);

}  // namespace ddp
