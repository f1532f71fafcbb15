#pragma once

#include <future>
#include <list>
#include <stop_token>

#include "common/artifact/artifact.h"
#include "common/rpc/access.h"

namespace ddp {

// Carries uploads from the coordinator and results to it, and tries again while it is away or busy.
class ArtifactClient {
 public:
  explicit ArtifactClient(Route route) : route_(std::move(route)) {}
  // Gives results that are under way a little time.
  ~ArtifactClient();

  // Empties `folder` for each try. Thread-safe.
  absl::Status Fetch(const std::string& upload_id, const std::string& folder,
                     const std::stop_token& stop) const;

  // Returns at once.
  void HandIn(const std::string& job_id, const std::string& run_id,
              std::vector<ArtifactFile> files);

 private:
  const Route route_;
  std::stop_source closing_;
  std::list<std::future<void>> deliveries_;
};

}  // namespace ddp
