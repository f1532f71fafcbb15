#include "client/api/pack_folder.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "client/api/git_ignores.h"
#include "client/api/ignore_rules.h"
#include "common/base/text.h"
#include "common/job/shipped_folder.h"
#include "common/os/files.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

bool Exists(const fs::path& path) { return access(path.c_str(), F_OK) == 0; }

absl::Status AddRulesOf(const fs::path& folder, const GitIgnores& git, IgnoreRules& rules) {
  for (const std::string name : {".gitignore", ".ddpignore"}) {
    if (!Exists(folder / name) || (git.is_from_repository && name == ".gitignore")) continue;
    DDP_ASSIGN_OR_RETURN(const std::string text, ReadFile(folder / name, 1'000'000));
    if (text.find('\0') != std::string::npos)
      return BadInput((folder / name).string(), " is not UTF-8 text. Save it as UTF-8.");
    rules.Add(folder, text);
  }
  return absl::OkStatus();
}

// Those of the folders above, as far as the repository's root.
absl::StatusOr<IgnoreRules> InheritedRules(fs::path folder, const GitIgnores& git) {
  std::vector<fs::path> above;
  while (!Exists(folder / ".git") && folder.has_relative_path())
    above.insert(above.begin(), folder = folder.parent_path());
  if (!Exists(folder / ".git")) above.clear();
  IgnoreRules rules;
  rules.Add("/", ".git\n__pycache__/\n");
  for (const fs::path& parent : above) DDP_RETURN_IF_ERROR(AddRulesOf(parent, git, rules));
  return rules;
}

class Packer {
 public:
  Packer(const v1::JobSpec& spec, std::vector<std::string>& warnings)
      : root_(spec.workdir()), output_(spec.output()), warnings_(warnings) {}

  absl::Status Walk(const fs::path& folder, const GitIgnores& git, IgnoreRules rules) {
    if (access(folder.c_str(), R_OK | X_OK) != 0)
      return SystemError("cannot read " + folder.string());
    DDP_RETURN_IF_ERROR(AddRulesOf(folder, git, rules));
    for (const std::string& name : ListFolder(folder)) {
      const fs::path path = folder / name;
      std::error_code ignored;
      const bool is_folder = fs::is_directory(path, ignored);
      if (rules.Ignores(path, is_folder, git.paths.contains(path)) || path == output_) continue;
      if (is_folder && (Exists(path / "pyvenv.cfg") || Exists(path / "conda-meta"))) continue;
      if (fs::is_regular_file(path, ignored)) {
        DDP_RETURN_IF_ERROR(Add(path));
      } else if (is_folder && !fs::is_symlink(path, ignored)) {
        DDP_RETURN_IF_ERROR(Exists(path / ".git") ? Walk(path, GitIgnores::Of(path), rules)
                                                  : Walk(path, git, rules));
      } else {
        warnings_.push_back(path.string() + " is not shipped: it is no file, and no plain folder");
      }
    }
    return absl::OkStatus();
  }

  // Whatever the rules say, if it is a file within the folder.
  absl::Status Insist(const std::string& word) {
    const std::string name = fs::path(word).lexically_normal();
    const auto is_it = [&](const auto& file) { return file.path() == name; };
    std::error_code ignored;
    const bool is_missing = IsPlainRelativePath(name) &&
                            fs::is_regular_file(root_ / name, ignored) &&
                            std::ranges::none_of(packed_folder.files(), is_it);
    return is_missing ? Add(root_ / name) : absl::OkStatus();
  }

  v1::ShippedFolder packed_folder;

 private:
  absl::Status Add(const fs::path& path) {
    DDP_ASSIGN_OR_RETURN(const OpenFile file, OpenRegularFile(path));
    const std::string name = path.lexically_relative(root_);
    largest_ = std::max(largest_, std::pair(file.size, name));
    if ((bytes_ += file.size) > kLargestShippedFolder ||
        packed_folder.files_size() == kMaxShippedFiles) {
      return BadInput(root_.string(), " holds more than the ", FormatBytes(kLargestShippedFolder),
                      " or ", Count(kMaxShippedFiles, "file"), " that can be shipped; ",
                      largest_.second, " alone has ", FormatBytes(largest_.first),
                      ". Name what the job does not need in .ddpignore, or set ship: false "
                      "(--no-ship) if the workers see this folder.");
    }
    auto& packed = *packed_folder.add_files();
    packed.set_path(name);
    packed.set_executable(access(path.c_str(), X_OK) == 0);
    DDP_ASSIGN_OR_RETURN(*packed.mutable_content(),
                         ReadAll(file.fd.get(), path.string(), kLargestShippedFolder));
    return absl::OkStatus();
  }

  const fs::path root_;
  const fs::path output_;
  std::vector<std::string>& warnings_;
  int64_t bytes_ = 0;
  std::pair<int64_t, std::string> largest_;
};

}  // namespace

absl::StatusOr<v1::ShippedFolder> PackFolder(const v1::JobSpec& spec,
                                             std::vector<std::string>& warnings) {
  const GitIgnores git = GitIgnores::Of(spec.workdir());
  DDP_ASSIGN_OR_RETURN(const IgnoreRules rules, InheritedRules(spec.workdir(), git));
  Packer packer(spec, warnings);
  DDP_RETURN_IF_ERROR(Within("workdir", packer.Walk(spec.workdir(), git, rules)));
  // The program, and the script that it runs. A later word may name a secret.
  for (int at = 0; at < std::min(spec.command_size(), 2); ++at)
    DDP_RETURN_IF_ERROR(packer.Insist(spec.command(at)));
  return std::move(packer.packed_folder);
}

}  // namespace ddp
