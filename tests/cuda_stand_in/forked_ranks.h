#pragma once

#include <functional>

#include "worker/runtime/comm/membership.h"

namespace ddp {

// Runs `body` in a process for each rank, since the stand-in is one GPU a process. It fails the
// test if a rank's expectations fail, or if a rank crashes or hangs.
void RunForkedRanks(int ranks, const std::function<void(const runtime::Membership&)>& body);

// A rank that goes too long without calling this is taken to hang.
void ReportProgress();

// Ends the calling rank at once, without a word to its peers. That is no failure.
[[noreturn]] void Die();

}  // namespace ddp
