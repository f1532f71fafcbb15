#pragma once

#include <filesystem>
#include <set>

namespace ddp {

// What git itself would leave out of a folder.
struct GitIgnores {
  // Without git, it has nothing. Outside a repository, the global ignore file still counts.
  static GitIgnores Of(const std::filesystem::path& folder);

  std::set<std::filesystem::path> paths;
  // Otherwise nobody has read the .gitignore files of the folders above.
  bool is_from_repository = false;
};

}  // namespace ddp
