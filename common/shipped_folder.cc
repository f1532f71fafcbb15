#include "common/shipped_folder.h"

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include "common/text.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp {

absl::Status CheckShippedFolder(const v1::ShippedFolder& folder) {
  int64_t bytes = 0;
  for (const auto& file : folder.files()) {
    bytes += std::ssize(file.content());
    for (const absl::string_view part : absl::StrSplit(file.path(), '/')) {
      if (part.empty() || part == "." || part == ".." || absl::StrContains(part, '\0'))
        return BadInput("folder: ", Quoted(file.path()), " is not a plain relative path.");
    }
  }
  if (bytes <= kLargestShippedFolder && folder.files_size() <= kMostShippedFiles)
    return absl::OkStatus();
  return BadInput("folder: the limits are ", FormatBytes(kLargestShippedFolder), " and ",
                  Count(kMostShippedFiles, "file"), ".");
}

}  // namespace ddp
