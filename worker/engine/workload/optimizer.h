#pragma once

#include "common/job/schedule.h"
#include "ddp/v1/job_spec.pb.h"
#include "worker/engine/backend/command_list.h"
#include "worker/engine/graph/parameter.h"

namespace ddp::engine {

// The vectors of state that it keeps beside the weights.
int SlotsOf(const v1::OptimizerSpec& optimizer);

// With its addresses and its samples left open. As in PyTorch, only the parameters that the loss
// has `reached` decay.
absl::StatusOr<Update> PlanUpdate(const v1::JobSpec& spec, const std::vector<Parameter>& parameters,
                                  const std::set<std::string>& reached);

// Where a cosine or linear schedule ends. 0 for the others.
int64_t DecaySteps(const v1::ScheduleSpec& rates, const Schedule& schedule);

// Steps count from 0.
double RateFactor(const v1::ScheduleSpec& rates, const Schedule& schedule, int64_t step);
StepValues ValuesForStep(const v1::JobSpec& spec, const Schedule& schedule, int64_t step);

}  // namespace ddp::engine
