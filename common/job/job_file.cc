#include "common/job/job_file.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include <absl/strings/match.h>

#include "common/job/job_check.h"
#include "common/job/yaml_reader.h"
#include "common/os/files.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLargestJobFile = 1'000'000;

class PathResolver {
 public:
  PathResolver(const std::string& job_file, const Origins& origins) : origins_(origins) {
    std::error_code ignored;
    working_folder_ = fs::current_path(ignored);
    job_folder_ = (working_folder_ / job_file).parent_path();
  }

  // A path in the file starts from the file's folder, and one typed in a shell from the shell's.
  void Resolve(const std::string& key, std::string& path) const {
    const size_t scheme = path.find("://");
    if (scheme != std::string::npos && path.find('/') > scheme) {
      if (absl::StartsWithIgnoreCase(path, "s3://")) path[0] = 's';
      while (path.size() > scheme + 3 && path.back() == '/') path.pop_back();
      return;
    }
    if (path.empty()) return;
    const char* home = std::getenv("HOME");
    if (path.starts_with("~/") && home != nullptr) path.replace(0, 1, home);
    const auto origin = origins_.find(key);
    const bool typed = origin != origins_.end() && !origin->second.in_file;
    fs::path resolved;
    for (const fs::path& part : (typed ? working_folder_ : job_folder_) / path) {
      std::error_code ignored;
      if (part == ".." && resolved.filename() != ".." && !fs::is_symlink(resolved, ignored)) {
        resolved = resolved.parent_path();
      } else if (part != "." && !part.empty()) {
        resolved /= part;
      }
    }
    path = resolved;
  }

  void Resolve(const std::string& key, v1::DataFiles& files) const {
    for (std::string& path : *files.mutable_inputs()) Resolve(key + ".inputs", path);
    Resolve(key + ".labels", *files.mutable_labels());
    for (std::string& path : *files.mutable_label_shards()) Resolve(key + ".labels", path);
  }

 private:
  const Origins& origins_;
  fs::path working_folder_;
  fs::path job_folder_;
};

// Where `key` was given or, if it is missing, the nearest group around it.
std::string PlaceOf(std::string key, const Origins& origins, const std::string& file) {
  while (!origins.contains(key)) {
    const size_t dot = key.rfind('.');
    if (dot == std::string::npos) return file;
    key.resize(dot);
  }
  return origins.at(key).place;
}

absl::StatusOr<v1::JobSpec> CompleteJob(v1::JobSpec spec, const std::string& path, Origins origins,
                                        const std::vector<std::string>& overrides) {
  for (const std::string& assignment : overrides) {
    DDP_RETURN_IF_ERROR(ApplyOverride(assignment, spec, origins));
  }
  const PathResolver paths(path, origins);
  if (!spec.command().empty() && spec.workdir().empty()) {
    spec.set_workdir(".");
    origins.erase("workdir");
  }
  paths.Resolve("workdir", *spec.mutable_workdir());
  paths.Resolve("requirements", *spec.mutable_requirements());
  paths.Resolve("model", *spec.mutable_model());
  paths.Resolve("init", *spec.mutable_init());
  paths.Resolve("output", *spec.mutable_output());
  if (spec.data().has_train()) paths.Resolve("data.train", *spec.mutable_data()->mutable_train());
  if (spec.data().has_validation())
    paths.Resolve("data.validation", *spec.mutable_data()->mutable_validation());
  if (spec.data().has_test()) paths.Resolve("data.test", *spec.mutable_data()->mutable_test());

  if (const std::optional<JobProblem> problem = CheckJob(spec)) {
    return BadInput(PlaceOf(problem->key, origins, path), ": ", problem->message);
  }
  return spec;
}

}  // namespace

absl::StatusOr<v1::JobSpec> CompleteTypedJob(const v1::JobSpec& spec,
                                             const std::vector<std::string>& overrides) {
  return CompleteJob(spec, "the command line", {}, overrides);
}

absl::StatusOr<v1::JobSpec> LoadJobFile(const std::string& path,
                                        const std::vector<std::string>& overrides) {
  DDP_ASSIGN_OR_RETURN(std::string text, ReadFile(path, kLargestJobFile));
  // YAML allows lines that end in CR alone, but yaml-cpp does not.
  if (text.find('\n') == std::string::npos) std::replace(text.begin(), text.end(), '\r', '\n');
  v1::JobSpec spec;
  Origins origins;
  DDP_RETURN_IF_ERROR(ReadJobYaml(text, path, spec, origins));
  return CompleteJob(spec, path, origins, overrides);
}

}  // namespace ddp
