#pragma once

namespace ddp {

// Makes this process the parent of the orphans below it, so that none can slip away.
void AdoptOrphans();

// Kills and reaps every process below this one. No Subprocess may still be waiting for one.
void KillDescendants();

}  // namespace ddp
