#pragma once

#include <memory>
#include <string>

#include "common/os/files.h"

namespace ddp::runtime {

inline constexpr char kWeightsFile[] = "model.safetensors";
inline constexpr char kModelFile[] = "model.onnx";
inline constexpr char kMetricsFile[] = "metrics.jsonl";
inline constexpr char kValidationFile[] = "validation.jsonl";
inline constexpr char kTraceFile[] = "trace.json";
inline constexpr char kResultFile[] = "result.json";

// One generation's right to write a job's output folder.
//
// Every file is drafted in a subfolder that is named after the run and the generation, and then
// renamed into place. A later generation moves that subfolder away, so each write of a writer that
// was frozen or cut off fails as a whole. Such a failure is PeerLost.
class OutputFolder {
 public:
  // Whether this run has written there before.
  static bool BelongsTo(const std::string& path, const std::string& run_id);

  // The latest in which this run has claimed it, or 0.
  static int64_t LatestGeneration(const std::string& path, const std::string& run_id);

  // Creates the folder. Refuses one that holds another run's files, unless told to `take_over`.
  static absl::StatusOr<std::shared_ptr<OutputFolder>> Claim(const std::string& path,
                                                             const std::string& run_id,
                                                             int64_t generation, bool take_over);

  // Whole or not at all. Threads may write different files at once.
  absl::Status Write(absl::string_view file, std::span<const absl::string_view> pieces) const;
  absl::Status Write(absl::string_view file, absl::string_view content) const {
    return Write(file, std::span(&content, 1));
  }
  void Remove(absl::string_view file) const;
  void MakeFolder(absl::string_view name) const;

  // The next AppendMetrics replaces what is there.
  void BeginMetricsAnew();
  // Both also go to TensorBoard's event file.
  absl::Status AppendMetrics(absl::string_view lines);
  absl::Status WriteValidations(absl::string_view all_lines);

 private:
  struct GrowingFile {
    UniqueFd fd;
    int64_t bytes = 0;
  };

  // The first call replaces the file, so an earlier writer's descriptor leads nowhere. A failure
  // leaves no part of `content` behind.
  absl::Status Append(absl::string_view name, GrowingFile& file, absl::string_view content);
  void Plot(absl::string_view group, absl::string_view lines);

  std::string PathOf(absl::string_view file) const { return absl::StrCat(path_, "/", file); }
  std::string DraftOf(absl::string_view file) const;
  absl::Status UnlessFenced(const absl::Status& status) const;

  std::string path_;
  std::string drafts_;
  GrowingFile metrics_;
  GrowingFile board_;
  std::string board_name_;
  size_t validation_bytes_ = 0;
};

}  // namespace ddp::runtime
