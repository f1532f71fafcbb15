#include "common/shipped_folder.h"

#include "common/files.h"
#include "common/text.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp {

absl::Status CheckShippedFolder(const v1::ShippedFolder& folder) {
  int64_t bytes = 0;
  for (const auto& file : folder.files()) {
    bytes += std::ssize(file.content());
    if (!IsPlainRelativePath(file.path()))
      return BadInput("folder: ", Quoted(file.path()), " is not a plain relative path.");
  }
  if (bytes <= kLargestShippedFolder && folder.files_size() <= kMostShippedFiles)
    return absl::OkStatus();
  return BadInput("folder: the limits are ", FormatBytes(kLargestShippedFolder), " and ",
                  Count(kMostShippedFiles, "file"), ".");
}

}  // namespace ddp
