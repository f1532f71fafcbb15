#pragma once

#include <string>
#include <vector>

namespace ddp {

// What a program or a shared library tells the loader.
struct ElfLinks {
  std::vector<std::string> needed;
  std::vector<std::string> search_path;  // RUNPATH and RPATH, with $ORIGIN filled in.
};

// Empty for any other file.
ElfLinks ReadElfLinks(const std::string& path);

}  // namespace ddp
