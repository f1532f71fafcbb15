#pragma once

#include <functional>
#include <memory>

#include "common/artifact/artifact.h"
#include "common/rpc/access.h"
#include "ddp/v1/job_service.pb.h"

namespace grpc {
class Channel;
}

namespace ddp {

inline bool TakesWork(const v1::Worker& worker) {
  return worker.state() == v1::Worker::idle || worker.state() == v1::Worker::busy;
}

// The coordinator's API, with errors worded for people. Thread-safe.
class CoordinatorClient {
 public:
  // Submit and Watch wait up to `patience` for a coordinator that went away to come back.
  explicit CoordinatorClient(const Route& route, double patience = 600);

  absl::StatusOr<v1::Job> Submit(v1::SubmitJobRequest request) const;
  absl::StatusOr<v1::Job> Get(const std::string& id) const;
  absl::StatusOr<v1::Job> Cancel(const std::string& id, bool interrupt = false) const;
  absl::StatusOr<v1::Job> Scale(const std::string& id, int least, int most) const;
  absl::StatusOr<v1::Job> Pause(const std::string& id) const;
  absl::StatusOr<v1::Job> Resume(const std::string& id) const;
  absl::StatusOr<v1::Worker> Drain(const std::string& name, bool undo) const;
  absl::StatusOr<v1::ListJobsResponse> List() const;
  absl::StatusOr<v1::ClusterStatus> Status() const;
  absl::StatusOr<v1::ListMetricsResponse> Metrics(const std::string& id) const;
  absl::StatusOr<v1::ListEventsResponse> LatestEvents(int count) const;

  absl::StatusOr<v1::ParcelReceipt> Upload(const std::vector<ArtifactFile>& files) const;
  absl::StatusOr<v1::ParcelReceipt> Download(const std::string& id,
                                             const std::string& folder) const;

  absl::StatusOr<v1::Token> CreateToken(const std::string& name, v1::Token::Role role) const;
  absl::StatusOr<v1::Token> RevokeToken(const std::string& name) const;
  absl::StatusOr<v1::ListTokensResponse> ListTokens() const;

  // Calls `on_update` until the job is final or it returns false. Returns the job as last seen.
  absl::StatusOr<v1::Job> Watch(const std::string& id,
                                const std::function<bool(const v1::JobUpdate&)>& on_update) const;

 private:
  template <typename Service, typename Method, typename Request, typename Response>
  absl::StatusOr<Response> Call(Method method, const Request& request, Response response) const;

  absl::Status Explain(const absl::Status& status) const;
  absl::Status AwaitReturn(const std::string& during) const;

  Route route_;
  double patience_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace ddp
