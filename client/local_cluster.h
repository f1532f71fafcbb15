#pragma once

#include <memory>
#include <vector>

#include "common/endpoint.h"
#include "common/subprocess.h"

namespace ddp {

class CoordinatorClient;

struct LocalOptions {
  int workers = 0;
  int threads = 0;  // A worker; 0 shares out the cores.
};

// A private coordinator and workers, as real processes that end with this object or this process.
// Use it on the main thread.
class LocalCluster {
 public:
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(const LocalOptions& options);

  ~LocalCluster();

  const Endpoint& coordinator() const { return endpoint_; }

  absl::Status AwaitWorkers(const CoordinatorClient& client);

 private:
  absl::Status StartCoordinator();

  Endpoint endpoint_;
  std::unique_ptr<Subprocess> coordinator_;
  std::vector<std::unique_ptr<Subprocess>> workers_;
};

}  // namespace ddp
