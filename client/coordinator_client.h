#pragma once

#include <functional>
#include <memory>

#include "common/endpoint.h"
#include "ddp/v1/job_service.pb.h"

namespace grpc {
class Channel;
}

namespace ddp {

// The coordinator's API, with errors worded for people. Thread-safe.
class CoordinatorClient {
 public:
  explicit CoordinatorClient(const Endpoint& coordinator);

  absl::StatusOr<v1::Job> Submit(const v1::JobSpec& spec) const;
  absl::StatusOr<v1::Job> Get(const std::string& id) const;
  absl::StatusOr<v1::Job> Cancel(const std::string& id) const;
  absl::StatusOr<v1::ListJobsResponse> List() const;
  absl::StatusOr<v1::ClusterStatus> Status() const;

  // Calls `on_update` until the job is final or it returns false. Returns the job as last seen.
  absl::StatusOr<v1::Job> Watch(const std::string& id,
                                const std::function<bool(const v1::JobUpdate&)>& on_update) const;

 private:
  template <typename Service, typename Method, typename Request, typename Response>
  absl::StatusOr<Response> Call(Method method, const Request& request, Response response) const;

  Endpoint coordinator_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace ddp
