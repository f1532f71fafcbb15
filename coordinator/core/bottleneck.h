#pragma once

#include <string>

#include "ddp/v1/job.pb.h"

namespace ddp::coordinator {

// From its members' times: what holds the job back most, and what to change. Empty without times.
std::string NameBottleneck(const v1::Job& job);

}  // namespace ddp::coordinator
