#pragma once

#include <memory>
#include <vector>

#include "client/api/coordinator_client.h"
#include "common/os/subprocess.h"

namespace ddp {

struct LocalOptions {
  std::string workers;  // A number, "auto", or empty for no local cluster.
  int threads = 0;      // A worker; 0 shares out the cores.
};

// The workers of a local cluster.
struct LocalPlan {
  // `device` is the job's.
  static absl::StatusOr<LocalPlan> Make(const LocalOptions& options, const std::string& device);

  std::vector<std::vector<std::string>> worker_flags;
  std::string why_cpu;
};

// A private coordinator and workers, as real processes that end with this object or this process.
// Only this user can reach them. Use it on the main thread.
class LocalCluster {
 public:
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(const LocalPlan& plan,
                                                             bool allow_commands);

  ~LocalCluster();

  // It does not wait for a coordinator that has died.
  CoordinatorClient Connect() const { return CoordinatorClient({endpoint_}, /*patience=*/0); }

  absl::Status AwaitWorkers(const CoordinatorClient& client);

 private:
  absl::Status StartCoordinator();

  Endpoint endpoint_;
  std::unique_ptr<Subprocess> coordinator_;
  std::vector<std::unique_ptr<Subprocess>> workers_;
};

}  // namespace ddp
