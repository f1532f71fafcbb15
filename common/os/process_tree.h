#pragma once

#include <sys/types.h>

namespace ddp {

// Makes this process the parent of the orphans below it, so that none can slip away.
void AdoptOrphans();

// Whether a signal is ending that process. With much memory, it can be waited for only much later.
bool IsDying(pid_t pid);

// Whether that process has a handler for the signal.
bool Handles(pid_t pid, int signal);

// Kills and reaps every process below this one. No Subprocess may still be waiting for one.
void KillDescendants();

}  // namespace ddp
