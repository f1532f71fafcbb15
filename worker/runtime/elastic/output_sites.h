#pragma once

#include <tuple>

#include "worker/runtime/elastic/session.h"

namespace ddp::runtime {

// A site is a disk that has the job's output folder. Ranks without shared storage have several, and
// a checkpoint in shards must outlive any one of them.
//
// Every member makes each call, and all get the same answer: what went wrong on a disk, or "".
class OutputSites {
 public:
  explicit OutputSites(ElasticSession& session) : session_(session) {}

  // Finds the sites, and has each one's first rank write the manifests there too. It must come
  // before any shard is written.
  absl::StatusOr<std::string> Survey();

  // Gives each member's shard file a second site. The leading rank's gets all of them, so that a
  // job can resume from that folder alone.
  absl::StatusOr<std::string> CopyShards(int64_t step, const std::string& own_file);

 private:
  absl::StatusOr<std::string> Find();
  absl::StatusOr<std::string> FirstProblem(const absl::Status& own);
  int place() const;

  ElasticSession& session_;
  std::tuple<std::string, int64_t, size_t> surveyed_;  // The output, generation and members.
  std::string problem_;
  std::vector<int> sites_;  // By member, the first one that sees the same folder.
};

}  // namespace ddp::runtime
