#pragma once

#include <map>
#include <set>

#include "common/os/files.h"
#include "ddp/v1/job.pb.h"

namespace ddp {

// torchrun's logging flags, as they were typed.
struct LogOptions {
  std::string folder;
  std::string redirects;
  std::string tee;
  std::string shown_ranks;
};

// Writes a command's lines to torchrun's files: RUN/attempt_N/RANK/stdout.log and stderr.log.
class RankLogs {
 public:
  static absl::StatusOr<RankLogs> Open(const LogOptions& options);

  // Returns whether the line is also to be shown.
  bool Take(const v1::LogLine& line);

 private:
  // By rank, 1 for standard output plus 2 for standard error. Rank -1 stands for all.
  using Streams = std::map<int, int>;

  Streams redirects_;
  Streams tee_;
  std::set<int> shown_;
  std::string folder_;
  int attempt_ = -1;
  std::map<std::string, UniqueFd> files_;
};

}  // namespace ddp
