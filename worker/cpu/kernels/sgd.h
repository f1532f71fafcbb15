#pragma once

#include "worker/device/script.h"

namespace ddp::cpu {

// `memory` is what the update's addresses count from.
void Sgd(const SgdUpdate& update, float* memory);

}  // namespace ddp::cpu
