#pragma once

#include <vector>

#include "coordinator/core/effects.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp::coordinator {

// A worker that is attached.
struct WorkerInfo {
  ConnectionId connection = 0;
  v1::Hello hello;
  int64_t ticket = 0;  // Of its latest trainer.
  Seconds last_seen = 0;
};

// All that a worker knows of what decides the bits of that job's script; the ranks compare the
// rest. For the engine, and for an older worker, it is the device's own fingerprint.
std::string ScriptFingerprint(const v1::JobSpec& spec, const v1::Device& device);

// The best set of `candidates` that are alike enough for one job. Some may share a GPU.
std::vector<const WorkerInfo*> BestPool(const v1::JobSpec& spec,
                                        const std::vector<const WorkerInfo*>& candidates);

// Keeps the first of the MIG instances of each GPU.
std::vector<const WorkerInfo*> OneOfEachGpu(const std::vector<const WorkerInfo*>& workers);

// The best set of `candidates` that a job can use together, with the fullest hosts first.
std::vector<const WorkerInfo*> Place(const v1::JobSpec& spec,
                                     const std::vector<const WorkerInfo*>& candidates);

// Makes each host's workers adjacent, beginning with the named worker or else the named host.
void OrderRanks(std::vector<const WorkerInfo*>& workers, const std::string& first_name,
                const std::string& first_host_id);

// Refuses a placement whose hosts could not reach each other.
absl::Status CheckReachable(const std::vector<const WorkerInfo*>& workers);

}  // namespace ddp::coordinator
