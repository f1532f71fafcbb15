#include "common/job/shipped_folder.h"

#include "common/base/text.h"
#include "common/os/files.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp {

absl::Status CheckShippedFolder(const v1::ShippedFolder& folder) {
  int64_t bytes = 0;
  for (const auto& file : folder.files()) {
    bytes += std::ssize(file.content());
    if (!IsPlainRelativePath(file.path()))
      return BadInput("folder: ", Quoted(file.path()), " is not a plain relative path.");
  }
  if (bytes <= kLargestShippedFolder && folder.files_size() <= kMaxShippedFiles)
    return absl::OkStatus();
  return BadInput("folder: the limits are ", FormatBytes(kLargestShippedFolder), " and ",
                  Count(kMaxShippedFiles, "file"), ".");
}

std::filesystem::path WorkFolderOf(const std::string& run_id) {
  return std::filesystem::absolute(StateFolder()) / "work" /
         ("job-" + std::filesystem::path(run_id).filename().string());
}

}  // namespace ddp
