#include "client/api/git_ignores.h"

#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "common/os/subprocess.h"

namespace ddp {
namespace {

absl::StatusOr<std::string> Git(const std::string& folder, std::vector<std::string> words) {
  words.insert(words.begin(), {"/usr/bin/env", "git", "-C", folder});
  return Subprocess::Output(words);
}

absl::StatusOr<std::string> ListIgnored(const std::string& folder, std::vector<std::string> words) {
  words.insert(words.end(),
               {"ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"});
  return Git(folder, std::move(words));
}

absl::StatusOr<std::string> ListAsIfInANewRepository(const std::string& folder) {
  std::error_code ignored;
  DDP_ASSIGN_OR_RETURN(
      const ScratchFolder empty,
      ScratchFolder::Create(std::filesystem::temp_directory_path(ignored) / "ddp-git-"));
  DDP_RETURN_IF_ERROR(Git(empty.path(), {"init", "--quiet", "--bare"}).status());
  return ListIgnored(folder, {"--git-dir", empty.path(), "--work-tree", "."});
}

}  // namespace

GitIgnores GitIgnores::Of(const std::filesystem::path& folder) {
  GitIgnores ignores;
  // Whoever runs a script from an ignored folder wants that folder's files.
  const bool is_ignored = Git(folder, {"check-ignore", "--quiet", "."}).ok();
  absl::StatusOr<std::string> listed = ListIgnored(folder, {});
  ignores.is_from_repository = listed.ok() && !is_ignored;
  if (!ignores.is_from_repository) listed = ListAsIfInANewRepository(folder);
  const std::string names = listed.value_or("");
  for (const absl::string_view name : absl::StrSplit(names, '\0', absl::SkipEmpty()))
    ignores.paths.insert(folder / std::string(absl::StripSuffix(name, "/")));
  return ignores;
}

}  // namespace ddp
