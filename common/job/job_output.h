#pragma once

#include <string>

#include <absl/strings/str_cat.h>

#include "ddp/v1/job.pb.h"

namespace ddp {

// In an output, it has the name of the token whose job wrote there.
inline constexpr char kOwnerFile[] = ".owner";

// These two are relative to the output. The second is the folder of the files that a manifest
// lists.
inline std::string CheckpointName(int64_t steps) {
  return absl::StrCat("checkpoints/step-", absl::Dec(steps, absl::kZeroPad9), ".ckpt");
}
inline std::string ShardsName(int64_t steps) {
  return absl::StrCat("checkpoints/step-", absl::Dec(steps, absl::kZeroPad9), ".shards");
}

// Within the output, that of a script's second or later ddpctl.Job.
inline std::string FolderOfJob(int number) { return absl::StrCat("job-", number); }

// The folder that has the files of the job's result.
inline std::string OutputOf(const v1::Job& job) {
  const int number = job.result().plan().job_number();
  return job.spec().output() + (number > 1 ? "/" + FolderOfJob(number) : "");
}

}  // namespace ddp
