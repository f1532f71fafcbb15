#include "client/commands/staged_files.h"

#include <filesystem>
#include <iostream>

#include "client/ui/table.h"
#include "common/base/text.h"

namespace ddp {
namespace {

Cache UsersCache() {
  const char* limit = std::getenv("DDP_CACHE_BYTES");
  const std::string folder =
      std::filesystem::absolute(CacheFolder()).lexically_normal() / "objects";
  setenv("DDP_STAGED", folder.c_str(), /*replace=*/1);
  return {folder, ParseBytes(limit != nullptr ? limit : "").value_or(kUsualCacheBytes)};
}

void Announce(const v1::Staging& progress) {
  if (!progress.path().empty() && progress.bytes() == 0)
    std::cerr << Line("fetching ", progress.path(), ", ", FormatBytes(progress.total_bytes()));
}

}  // namespace

StagedFiles::StagedFiles()
    : stager_(store_, UsersCache(), Announce, [](const std::string& key, const std::string& path) {
        return CompanionsOf(key, path, -1);
      }) {}

}  // namespace ddp
