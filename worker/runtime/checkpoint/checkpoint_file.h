#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/base/range.h"
#include "common/job/job_output.h"
#include "common/os/pages.h"
#include "ddp/v1/stored.pb.h"
#include "worker/runtime/output/output_folder.h"

// What surrounds a checkpoint's values. docs/fault-tolerance.md describes the format.

namespace ddp::runtime {

// All that defines a job's math, by name.
using Math = std::map<std::string, std::string>;

// The keys of the math that decide the learning rates, and whether a resumed job may change them.
struct RateChanges {
  std::set<std::string> keys;
  bool allowed = false;
};

// A trainer's state as it is stored, or handed to another rank. Later steps do not change it.
struct SavedState {
  v1::CheckpointHeader header;
  // One after another. A state that was read or received has them in one part.
  std::vector<absl::string_view> values;
  std::shared_ptr<const void> owner;  // Of their memory.
};

// The paths of an output folder's checkpoints, by step.
std::map<int64_t, std::string> ListCheckpoints(const std::string& output,
                                               absl::string_view suffix = ".ckpt");

absl::Status WriteCheckpointFile(const OutputFolder& folder, const SavedState& state,
                                 const Math& math);

// Copies the checkpoints of the output folder `from`.
absl::Status CopyCheckpoints(const std::string& from, const OutputFolder& to);

bool IsCheckpoint(absl::string_view content);
// DataLoss if it is damaged.
absl::StatusOr<SavedState> ReadCheckpointFile(const std::string& path);

// The bytes of the state that a manifest's file has, one after another.
std::vector<Range> RangesOf(const v1::ShardFile& file);
std::optional<Pages> MapShardIfSound(const std::string& folder, const v1::ShardFile& file);

// Gives the newest sound checkpoint to `take`, and returns whether there was one. Damaged ones, and
// those for which `take` returns DataLoss, are named to `warn`. Other math is an error.
absl::StatusOr<bool> ReadNewestCheckpoint(
    const std::string& output, const Math& math, const RateChanges& rates,
    const std::function<absl::Status(const SavedState&)>& take,
    const std::function<void(const std::string&)>& warn, std::optional<int64_t> before = {});

}  // namespace ddp::runtime
