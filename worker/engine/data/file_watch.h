#pragma once

#include <string>

#include "common/os/pages.h"

// Data stays in its files while a job trains, so writing to one would change the job.

namespace ddp::engine {

// As Pages::MapFile, and it watches the file for as long as the pages are in use.
absl::StatusOr<Pages> MapWatchedFile(const std::string& path);

// A watched file that has been written to since it was mapped, or "". One that was replaced or
// removed does not count, as its mapping keeps the old content.
std::string FindOverwrittenFile();

}  // namespace ddp::engine
