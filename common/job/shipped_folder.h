#pragma once

#include <cstdint>
#include <filesystem>

#include "common/base/status.h"

namespace ddp {

namespace v1 {
class ShippedFolder;
}

inline constexpr int64_t kLargestShippedFolder = 32'000'000;
inline constexpr int kMaxShippedFiles = 10'000;
// Of a request with such a folder, names included.
inline constexpr int kLargestRequest = 48'000'000;

// The one file of the artifact in which such a folder travels.
inline constexpr char kShippedFolderFile[] = "folder.binpb";
// What a launcher logs, and a client shows, while the packages that the folder needs are installed.
inline constexpr char kBuildingEnvironment[] = "building the job's Python environment";

// Refuses paths that would lead out of the folder.
absl::Status CheckShippedFolder(const v1::ShippedFolder& folder);

// Where a worker unpacks a run's folder.
std::filesystem::path WorkFolderOf(const std::string& run_id);

}  // namespace ddp
