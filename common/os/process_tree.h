#pragma once

#include <sys/types.h>

#include <vector>

namespace ddp {

// Makes this process the parent of the orphans below it, so that none can slip away.
void AdoptOrphans();

// Whether a signal is ending that process. With much memory, it can be waited for only much later.
bool IsDying(pid_t pid);

// Whether that process has a handler for the signal.
bool Handles(pid_t pid, int signal);

// Whether that thread is held by a debugger or a signal, or waits for a disk.
bool IsHeld(pid_t thread);

// Parents come before their children.
std::vector<pid_t> DescendantsOf(pid_t ancestor);

// Kills and reaps every process below this one. No Subprocess may still be waiting for one.
void KillDescendants();

}  // namespace ddp
