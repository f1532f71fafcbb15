#pragma once

#include <sys/types.h>

#include <vector>

namespace ddp {

// Makes this process the parent of the orphans below it, so that none can slip away.
void AdoptOrphans();

// Every process below this one.
std::vector<pid_t> Descendants();

// Kills them all, and reaps them. No Subprocess may still be waiting for one of them.
void KillDescendants();

}  // namespace ddp
