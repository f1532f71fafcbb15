#pragma once

#include <string>

#include "common/files.h"

namespace ddp {

inline constexpr char kWeightsFile[] = "model.safetensors";
inline constexpr char kModelFile[] = "model.onnx";
inline constexpr char kMetricsFile[] = "metrics.jsonl";
inline constexpr char kResultFile[] = "result.json";

// A job's output folder, held by that job alone.
class OutputFolder {
 public:
  // Creates the folder. Refuses one that has any file that a job writes, even if two jobs race.
  static absl::StatusOr<OutputFolder> Claim(const std::string& path);

  // After a failure, the lines are tried again with the next ones.
  absl::Status AppendMetrics(absl::string_view lines);

  // Whole or not at all.
  absl::Status Write(absl::string_view file, absl::string_view content) const;

 private:
  std::string PathOf(absl::string_view file) const { return absl::StrCat(path_, "/", file); }

  std::string path_;
  UniqueFd metrics_;
  int64_t metrics_bytes_ = 0;
  std::string unwritten_;
};

}  // namespace ddp
