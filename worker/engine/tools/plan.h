#pragma once

#include "common/base/status.h"
#include "ddp/v1/advice.pb.h"

namespace ddp::engine {

// Predicts each strategy's memory and speed on each of the forecast's hardware, from the memory
// plan and from timings on `device_name`. It trains nothing.
absl::Status FillForecast(const std::string& device_name, v1::Forecast& forecast);

}  // namespace ddp::engine
