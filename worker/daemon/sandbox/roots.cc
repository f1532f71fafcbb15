#include "worker/daemon/sandbox/roots.h"

#include <algorithm>
#include <filesystem>

#include <absl/strings/str_join.h>
#include <spdlog/spdlog.h>

#include "common/os/files.h"
#include "common/storage/s3_settings.h"
#include "worker/daemon/sandbox/library_paths.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

// The part that does not exist yet is taken as it is spelled. Empty if it cannot be resolved.
std::string Resolved(const std::string& path) {
  std::error_code ignored;
  return fs::weakly_canonical(path, ignored);
}

}  // namespace

std::vector<std::pair<std::string, std::string>> DataPathsOf(const v1::JobSpec& spec,
                                                             bool expanded) {
  std::vector<std::pair<std::string, std::string>> paths;
  const auto add = [&](const std::string& key, const std::string& path) {
    const size_t member = path.rfind('#');
    std::error_code ignored;
    if (path.empty()) return;
    if (IsObjectPath(path)) return void(paths.emplace_back(key, path));
    const std::string file = fs::exists(path, ignored) ? path : path.substr(0, member);
    for (const std::string& match : expanded ? Glob(file) : std::vector{file})
      paths.emplace_back(key, match);
  };
  const v1::DataSpec& data = spec.data();
  for (const auto& [split, files] : {std::pair("train", &data.train()),
                                     {"validation", &data.validation()},
                                     {"test", &data.test()}}) {
    for (const std::string& path : files->inputs())
      add(absl::StrCat("data.", split, ".inputs"), path);
    add(absl::StrCat("data.", split, ".labels"), files->labels());
    for (const std::string& path : files->label_shards())
      add(absl::StrCat("data.", split, ".labels"), path);
  }
  return paths;
}

absl::Status Roots::Add(const std::string& path, bool writable) {
  const char* flag = writable ? "--write-root " : "--read-root ";
  if (IsObjectPath(path)) {
    const absl::StatusOr<ObjectPath> prefix = ObjectPath::Parse(path);
    if (!prefix.ok()) return BadInput(flag, prefix.status().message());
    prefixes_.emplace_back(*prefix, writable);
  } else if (std::error_code ignored; fs::is_directory(path, ignored)) {
    roots_.push_back(
        {fs::absolute(path).lexically_normal(), Resolved(fs::absolute(path)), writable});
  } else {
    return BadInput(flag, path, " is not a folder. Create it, or check the path.");
  }
  return absl::OkStatus();
}

absl::Status Roots::KeepSecrets(const WorkerOptions& options) {
  for (const auto& [flag, file] : {std::pair("--token-file ", options.coordinator.token_file),
                                   {"--s3-credentials ", options.s3_credentials}}) {
    if (file.empty()) continue;
    const fs::path real = Resolved(fs::absolute(file));
    if (Allows(real, false))
      return BadInput(flag, file, " lies in a root, where jobs could read it. Move it.");
    secrets_.push_back(file == options.s3_credentials ? real : real.parent_path());
  }
  if (!options.s3_credentials.empty() && !confines_)
    return BadInput(
        "--s3-credentials: without roots, jobs could read that file. Give --read-root and "
        "--write-root, or use the AWS_ variables.");
  if (!options.s3_credentials.empty() && options.allow_commands && !Landlock::IsAvailable())
    return BadInput(
        "--s3-credentials: this kernel has no Landlock 2, so commands could read that file. "
        "Upgrade it, or use the AWS_ variables.");
  if (std::string shared = Resolved(fs::absolute(SharedCredentialsFile())); !shared.empty())
    secrets_.push_back(std::move(shared));
  return absl::OkStatus();
}

absl::StatusOr<Roots> Roots::From(const WorkerOptions& options, bool has_token) {
  Roots roots;
  for (const std::string& path : options.read_roots) DDP_RETURN_IF_ERROR(roots.Add(path, false));
  for (const std::string& path : options.write_roots) DDP_RETURN_IF_ERROR(roots.Add(path, true));
  roots.confines_ =
      (has_token && !options.unconfined) || !roots.roots_.empty() || !roots.prefixes_.empty();
  DDP_RETURN_IF_ERROR(roots.KeepSecrets(options));
  if (roots.confines_ && !Landlock::IsAvailable()) {
    spdlog::warn(
        "this kernel has no Landlock 2, so only the paths in job files are held to the roots, "
        "and not the links inside folders or what commands do");
  }
  return roots;
}

bool Roots::Allows(const std::string& real, bool writing) const {
  return !real.empty() && std::any_of(roots_.begin(), roots_.end(), [&](const Root& root) {
    return (root.writable || !writing) && IsWithin(real, root.real);
  });
}

bool Roots::MayWrite(const std::string& real) const { return !confines_ || Allows(real, true); }

bool Roots::ClaimsForWriting(const std::string& path) const {
  return MayWrite(Resolved(path)) ||
         std::any_of(roots_.begin(), roots_.end(), [&](const Root& root) {
           return root.writable && IsWithin(path, root.spelled);
         });
}

absl::Status Roots::CheckPath(const std::string& key, const std::string& path, bool writing) const {
  if (!IsObjectPath(path) && Allows(Resolved(path), writing)) return absl::OkStatus();
  std::vector<std::string> allowed;
  for (const auto& [prefix, writable] : prefixes_) {
    if (writing && !writable) continue;
    if (IsObjectPath(path) && prefix.Contains(ObjectPath::Parse(path).value_or(ObjectPath())))
      return absl::OkStatus();
    allowed.push_back(prefix.ToString());
  }
  for (const Root& root : roots_) {
    if (root.writable || !writing) allowed.push_back(root.spelled);
  }
  return BadInput(
      key, ": ", path, " is outside the folders that this worker lets jobs ",
      writing ? "write" : "read", " (", allowed.empty() ? "none" : absl::StrJoin(allowed, ", "),
      "), once links are followed. ",
      key.starts_with("data.") ? "Data is not uploaded: put it in one" : "Use one",
      " of them, or start the workers with ", writing ? "--write-root." : "--read-root.");
}

absl::Status Roots::Check(const v1::JobSpec& spec) const {
  if (!confines_) return absl::OkStatus();
  // Patterns come first, so that a refusal names no file that lies outside the roots.
  auto paths = DataPathsOf(spec, false);
  std::ranges::copy(DataPathsOf(spec, true), std::back_inserter(paths));
  paths.insert(paths.end(), {{"model", spec.model()},
                             {"init", spec.init()},
                             {"workdir", spec.ship() ? "" : spec.workdir()},
                             {"output", spec.output()}});
  for (const auto& [key, path] : paths) {
    if (!path.empty()) DDP_RETURN_IF_ERROR(CheckPath(key, path, key == "output"));
  }
  return absl::OkStatus();
}

bool Roots::JobsCanAlter(const std::string& path) const {
  fs::path above;
  for (const fs::path& part : fs::path(path)) {
    if (Allows(Resolved(above /= part), true)) return true;
    std::error_code no_link;
    const fs::path target = fs::read_symlink(above, no_link);
    if (!no_link && JobsCanAlter(above.parent_path() / target)) return true;
  }
  return false;
}

std::optional<Landlock> Roots::ToLandlock() const {
  if (!confines_ || !Landlock::IsAvailable()) return std::nullopt;
  Landlock rules(secrets_);
  // Otherwise a job could leave a link or a setting that opens any file to the next.
  const auto trusted = [this](const std::string& path) { return !JobsCanAlter(path); };
  for (const std::string& path : LibraryPaths(trusted)) rules.AllowSystem(path);
  for (const Root& root : roots_) rules.Allow(root.real, root.writable);
  return rules;
}

}  // namespace ddp
