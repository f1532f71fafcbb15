#pragma once

#include <future>

#include "worker/runtime/elastic/output_sites.h"

// Checkpoints of a TrainState that is sharded by bytes. No rank sees more than its own part.

namespace ddp::runtime {

// Every member makes each call but the const ones.
class ShardCheckpointWriter {
 public:
  explicit ShardCheckpointWriter(ElasticSession& session) : session_(session), sites_(session) {}

  // False if some rank cannot write to the output.
  absl::StatusOr<bool> IsPossible();

  // Starts writing `own`. `manifest` is the rest of the state.
  absl::Status Begin(StateShard own, SavedState manifest, CheckpointRanking ranking);
  // Between Begin and Commit, within one generation.
  bool is_pending() const { return file_.valid() && generation_ == session_.generation(); }
  bool is_writing() const;
  // Waits for all ranks' files, and then has the manifest written. A failed disk is a warning.
  absl::Status Commit();

 private:
  ElasticSession& session_;
  OutputSites sites_;
  int64_t generation_ = 0;
  SavedState manifest_;
  CheckpointRanking ranking_;
  std::future<absl::StatusOr<v1::ShardFile>> file_;
};

// All ranks of `group` share out the reading of a manifest's files, and each returns what it has
// read. If none of them has a sound copy of some file, all return DataLoss.
absl::StatusOr<StateShard> ReadShardFiles(ProcessGroup& group, const std::string& output,
                                          const v1::CheckpointHeader& manifest);

}  // namespace ddp::runtime
