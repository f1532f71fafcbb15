#pragma once

#include <string>
#include <vector>

#include "common/os/subprocess.h"
#include "ddp/v1/cluster.pb.h"

// Questions about this host's devices. A ddp-trainer process answers them, so that the caller
// never loads a driver, and a driver's crash cannot take it down.

namespace ddp {

std::string TrainerPath();

template <typename Answer>
absl::StatusOr<Answer> AskTrainer(std::vector<std::string> words, const std::string& input = "",
                                  int ruleset = -1) {
  words.insert(words.begin(), TrainerPath());
  DDP_ASSIGN_OR_RETURN(const std::string bytes, Subprocess::Output(words, input, ruleset));
  Answer answer;
  if (answer.ParseFromString(bytes)) return answer;
  return absl::InternalError(TrainerPath() +
                             " does not belong to this version. Install both again.");
}

// `device` is "cpu:THREADS" or "cuda:INDEX". `ruleset` is a Landlock ruleset for the trainer.
absl::StatusOr<v1::Device> DescribeDevice(const std::string& device, int ruleset = -1);

// A failure shows as the inventory's problem.
v1::GpuInventory ProbeGpus();

// At least one, or an error that says why there is none.
absl::StatusOr<std::vector<v1::Gpu>> UsableGpus();

}  // namespace ddp
