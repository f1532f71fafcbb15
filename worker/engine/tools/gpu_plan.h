#pragma once

#include "common/base/status.h"
#include "ddp/v1/job.pb.h"
#include "ddp/v1/model_tools.pb.h"

namespace ddp::engine {

// What the job would run on a GPU that need not be here: "h100" or "a100".
absl::StatusOr<v1::GpuPlanReport> ReportGpuPlan(const std::string& gpu, const v1::JobSpec& spec);

}  // namespace ddp::engine
