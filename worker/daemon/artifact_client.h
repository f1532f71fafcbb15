#pragma once

#include <stop_token>

#include "common/artifact/artifact.h"
#include "common/rpc/access.h"
#include "ddp/v1/worker_service.pb.h"

namespace ddp {

// Carries uploads from the coordinator and results to it, and tries again while it is away, busy or
// short of disk. Thread-safe.
class ArtifactClient {
 public:
  struct Observer {
    std::function<void()> on_chunk;
    // Hears of each failed try, and says whether to make another.
    std::function<bool(const absl::Status&)> tries_again;
  };

  explicit ArtifactClient(Route route) : route_(std::move(route)) {}

  // Empties `folder` for each try.
  absl::Status Fetch(const std::string& id, const std::string& folder,
                     const std::stop_token& stop) const;

  // `label` has all but the chunk. Returns the artifact's id, unless an earlier try had arrived.
  absl::StatusOr<std::string> HandIn(v1::ResultChunk label, const std::vector<ArtifactFile>& files,
                                     const Observer& observer, const std::stop_token& stop) const;

 private:
  const Route route_;
};

// Whether a later try may succeed.
bool IsPassing(const absl::Status& status);

}  // namespace ddp
