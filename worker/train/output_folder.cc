#include "worker/train/output_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

namespace ddp {
namespace {

absl::Status Occupied(const std::string& path, absl::string_view file) {
  return BadInput("output: ", path, " already holds another run's ", file,
                  ". Choose another folder with --set output=FOLDER, or move this one away.");
}

absl::Status Unwritable(const std::string& path, std::error_code error) {
  return BadInput("output: cannot write to ", path, ": ", error.message(),
                  ". Choose a folder that the worker may write to.");
}

}  // namespace

absl::StatusOr<OutputFolder> OutputFolder::Claim(const std::string& path) {
  OutputFolder folder;
  folder.path_ = path;
  std::error_code error;
  for (const char* file : {kResultFile, kWeightsFile, kModelFile, "checkpoints"}) {
    if (exists(std::filesystem::symlink_status(folder.PathOf(file), error)))
      return Occupied(path, file);
  }
  std::filesystem::create_directories(path, error);
  if (error) return Unwritable(path, error);
  const int fd = open(folder.PathOf(kMetricsFile).c_str(),
                      O_WRONLY | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0666);
  if (fd < 0 && errno == EEXIST) return Occupied(path, kMetricsFile);
  if (fd < 0) return Unwritable(path, {errno, std::generic_category()});
  folder.metrics_ = UniqueFd(fd);
  return folder;
}

absl::Status OutputFolder::AppendMetrics(absl::string_view lines) {
  absl::StrAppend(&unwritten_, lines);
  absl::Status status = WriteAll(metrics_.get(), PathOf(kMetricsFile), unwritten_);
  if (status.ok()) {
    metrics_bytes_ += std::ssize(unwritten_);
    unwritten_.clear();
  } else if (ftruncate(metrics_.get(), metrics_bytes_) != 0) {  // Leaves no half line.
    return SystemError("cannot write " + PathOf(kMetricsFile));
  }
  return status;
}

absl::Status OutputFolder::Write(absl::string_view file, absl::string_view content) const {
  return WriteFileAtomically(PathOf(file), content);
}

}  // namespace ddp
