#pragma once

#include <functional>
#include <string>
#include <vector>

namespace ddp {

// The folders and files that a job must read to load its libraries: those that the loader's
// settings name, those that the libraries name in turn, and NCCL's plugins and settings.
// A path that is not `trusted` is neither listed nor followed.
std::vector<std::string> LibraryPaths(const std::function<bool(const std::string&)>& trusted);

}  // namespace ddp
