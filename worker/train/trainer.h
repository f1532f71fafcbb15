#pragma once

#include "worker/device/device.h"
#include "worker/train/journal.h"

namespace ddp {

// One rank's whole part in a job: load, meet the others, train, evaluate. Rank 0 tells `journal`
// what happens, and ends it if the job succeeds.
absl::Status RunJob(const v1::JobSpec& spec, const Membership& membership, Device& device,
                    Journal& journal);

}  // namespace ddp
