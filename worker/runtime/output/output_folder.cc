#include "worker/runtime/output/output_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>
#include <absl/time/clock.h>
#include <nlohmann/json.hpp>

#include "worker/runtime/comm/membership.h"
#include "worker/runtime/output/tensorboard.h"

namespace ddp::runtime {
namespace {

absl::Status Occupied(const std::string& path, absl::string_view file) {
  return BadInput(
      "output: ", path, " already holds another run's ", file,
      ". Choose another folder with --set output=FOLDER, or continue that run with --resume.");
}

absl::Status Unwritable(const std::string& path, std::error_code error) {
  return BadInput("output: cannot write to ", path, ": ", error.message(),
                  ". Choose a folder that the worker may write to.");
}

constexpr char kDraftsPrefix[] = ".writer-";
constexpr char kBoardPrefix[] = "events.out.tfevents.";
constexpr char kBoardSuffix[] = ".ddpctl";

std::string DraftsPrefix(const std::string& run_id) {
  return absl::StrCat(kDraftsPrefix, run_id, "-");
}

bool SaysSucceeded(const std::string& result_file) {
  const auto result = nlohmann::json::parse(ReadFile(result_file, 1 << 24).value_or(""), nullptr,
                                            /*allow_exceptions=*/false);
  return result.contains("state") && result["state"] == "succeeded";
}

// Of two runs that race for an empty folder, the one that creates the metrics file wins.
absl::Status ClaimEmpty(const std::string& path) {
  const UniqueFd metrics(open(absl::StrCat(path, "/", kMetricsFile).c_str(),
                              O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (metrics.valid()) return absl::OkStatus();
  return errno == EEXIST ? Occupied(path, kMetricsFile)
                         : Unwritable(path, {errno, std::generic_category()});
}

}  // namespace

bool OutputFolder::BelongsTo(const std::string& path, const std::string& run_id) {
  const std::vector<std::string> names = ListFolder(path);
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    return name.starts_with(DraftsPrefix(run_id));
  });
}

int64_t OutputFolder::LatestGeneration(const std::string& path, const std::string& run_id) {
  int64_t latest = 0;
  for (const std::string& name : ListFolder(path)) {
    absl::string_view number = name;
    int64_t generation = 0;
    if (absl::ConsumePrefix(&number, DraftsPrefix(run_id)) && absl::SimpleAtoi(number, &generation))
      latest = std::max(latest, generation);
  }
  return latest;
}

absl::StatusOr<std::shared_ptr<OutputFolder>> OutputFolder::Claim(const std::string& path,
                                                                  const std::string& run_id,
                                                                  int64_t generation,
                                                                  bool take_over) {
  const auto folder = std::make_shared<OutputFolder>();
  folder->path_ = path;
  folder->drafts_ = folder->PathOf(absl::StrCat(DraftsPrefix(run_id), generation));
  const bool was_ours = BelongsTo(path, run_id);
  const bool fresh = !take_over && !was_ours;
  std::error_code error;
  for (const char* file :
       {kResultFile, kWeightsFile, kModelFile, kMetricsFile, kValidationFile, "checkpoints"}) {
    if (fresh && exists(std::filesystem::symlink_status(folder->PathOf(file), error)))
      return Occupied(path, file);
  }
  std::filesystem::create_directories(folder->drafts_, error);
  if (error) return Unwritable(path, error);

  absl::Status claim = fresh ? ClaimEmpty(path) : absl::OkStatus();
  std::vector<std::string> earlier;
  for (const std::string& name : ListFolder(path)) {
    if (!name.starts_with(kDraftsPrefix) || folder->PathOf(name) == folder->drafts_) continue;
    absl::string_view number = name;
    int64_t theirs = 0;
    const bool ours =
        absl::ConsumePrefix(&number, DraftsPrefix(run_id)) && absl::SimpleAtoi(number, &theirs);
    if (theirs > generation) claim.Update(GenerationOver());
    if (ours || take_over) earlier.push_back(name);
  }
  if (!claim.ok()) {
    rmdir(folder->drafts_.c_str());
    return claim;
  }
  for (const std::string& name : earlier) folder->Remove(name);
  // Any other result describes a run that is now being continued. This run's success may already
  // be on its way to the coordinator, and can only be written again as it is.
  if (!was_ours || !SaysSucceeded(folder->PathOf(kResultFile))) folder->Remove(kResultFile);
  folder->MakeFolder("checkpoints");
  return folder;
}

void OutputFolder::MakeFolder(absl::string_view name) const { mkdir(PathOf(name).c_str(), 0777); }

std::string OutputFolder::DraftOf(absl::string_view file) const {
  return drafts_ / std::filesystem::path(std::string(file)).filename();
}

absl::Status OutputFolder::UnlessFenced(const absl::Status& status) const {
  return status.ok() || access(drafts_.c_str(), F_OK) == 0
             ? status
             : PeerLost("another writer has taken over " + path_);
}

absl::Status OutputFolder::Write(absl::string_view file,
                                 std::span<const absl::string_view> pieces) const {
  return UnlessFenced(WriteFileAtomically(PathOf(file), DraftOf(file), pieces));
}

void OutputFolder::Remove(absl::string_view file) const {
  std::error_code ignored;
  if (rename(PathOf(file).c_str(), DraftOf(file).c_str()) == 0)
    std::filesystem::remove_all(DraftOf(file), ignored);
}

absl::Status OutputFolder::Append(absl::string_view name, GrowingFile& file,
                                  absl::string_view content) {
  const std::string path = PathOf(name);
  if (!file.fd.valid()) {
    UniqueFd fd(
        open(DraftOf(name).c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0666));
    absl::Status status =
        fd.valid() ? WriteAll(fd.get(), path, content) : SystemError("cannot write " + path);
    if (status.ok() && rename(DraftOf(name).c_str(), path.c_str()) != 0)
      status = SystemError("cannot write " + path);
    unlink(DraftOf(name).c_str());
    DDP_RETURN_IF_ERROR(UnlessFenced(status));
    file.fd = std::move(fd);
  } else if (absl::Status status = WriteAll(file.fd.get(), path, content); !status.ok()) {
    return ftruncate(file.fd.get(), file.bytes) == 0 ? status
                                                     : SystemError("cannot repair " + path);
  }
  file.bytes += std::ssize(content);
  return absl::OkStatus();
}

void OutputFolder::BeginMetricsAnew() {
  if (std::exchange(metrics_, {}).fd.valid()) board_ = {}, validation_bytes_ = 0;
}

absl::Status OutputFolder::AppendMetrics(absl::string_view lines) {
  DDP_RETURN_IF_ERROR(Append(kMetricsFile, metrics_, lines));
  Plot("train", lines);
  return absl::OkStatus();
}

absl::Status OutputFolder::WriteValidations(absl::string_view all_lines) {
  DDP_RETURN_IF_ERROR(Write(kValidationFile, all_lines));
  Plot("validation",
       absl::ClippedSubstr(all_lines, std::exchange(validation_bytes_, all_lines.size())));
  return absl::OkStatus();
}

// Each writer repeats the whole history, under a later name, so that a TensorBoard that is running
// moves on to it. The plots are not worth failing a job for.
void OutputFolder::Plot(absl::string_view group, absl::string_view lines) {
  const bool is_new = !board_.fd.valid();
  if (is_new) {
    for (const std::string& name : ListFolder(path_)) {
      if (name.starts_with(kBoardPrefix) && name.ends_with(kBoardSuffix)) Remove(name);
    }
    board_name_ = absl::StrCat(kBoardPrefix, absl::ToUnixMillis(absl::Now()), kBoardSuffix);
  }
  Append(board_name_, board_, (is_new ? BoardHeader() : "") + BoardRecords(group, lines))
      .IgnoreError();
}

}  // namespace ddp::runtime
