#pragma once

#include <atomic>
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
  // Calls wait while the coordinator is at a limit. They wait up to `patience` for one that has
  // answered before to come back, and a few seconds for one that has not.
  explicit CoordinatorClient(const Route& route, double patience = 600);

  absl::StatusOr<v1::Job> Submit(v1::SubmitJobRequest request) const;
  absl::StatusOr<v1::Job> Get(const std::string& id) const;
  absl::StatusOr<v1::Job> Cancel(const std::string& id, bool interrupt = false) const;
  absl::StatusOr<v1::Job> Scale(const std::string& id, int least, int most, bool force) const;
  absl::StatusOr<v1::Job> Pause(const std::string& id, bool force) const;
  absl::StatusOr<v1::Job> Resume(const std::string& id, bool force) const;
  absl::StatusOr<v1::Job> Migrate(const std::string& id, bool force) const;
  absl::StatusOr<v1::GetStacksResponse> Stacks(const std::string& id) const;
  absl::StatusOr<v1::Worker> Drain(const std::string& name, bool undo, bool force) const;
  absl::StatusOr<v1::ListJobsResponse> List(v1::ListJobsRequest request) const;
  absl::StatusOr<v1::ClusterStatus> Status() const;
  absl::StatusOr<v1::ListMetricsResponse> Metrics(const std::string& id) const;
  absl::StatusOr<v1::ListEventsResponse> LatestEvents(int count) const;

  absl::StatusOr<v1::ParcelReceipt> Upload(const std::vector<ArtifactFile>& files) const;
  // These two empty `folder` for each try.
  absl::StatusOr<v1::ParcelReceipt> Download(const std::string& id,
                                             const std::string& folder) const;

  absl::StatusOr<v1::ParcelReceipt> BackUp(const std::string& folder) const;

  absl::StatusOr<v1::Token> CreateToken(const v1::CreateTokenRequest& request) const;
  absl::StatusOr<v1::Token> RevokeToken(const std::string& name) const;
  absl::StatusOr<v1::ListTokensResponse> ListTokens() const;

  // Calls `on_update` until the job is final or it returns false. Returns the job as last seen.
  absl::StatusOr<v1::Job> Watch(const std::string& id,
                                const std::function<bool(const v1::JobUpdate&)>& on_update) const;

 private:
  template <typename Service, typename Method, typename Request, typename Response>
  absl::StatusOr<Response> Call(Method method, const Request& request, Response response,
                                const std::string& during = "waiting for its answer") const;

  absl::Status Greet() const;
  absl::Status Explain(const absl::Status& status) const;
  // Makes `attempt` again for as long as that may help. `during` is for the news of a loss.
  absl::Status Persist(const std::string& during,
                       const std::function<absl::Status()>& attempt) const;
  template <typename Open>
  absl::StatusOr<v1::ParcelReceipt> Fetch(const std::string& folder, const Open& open) const;
  // What a watch would send, with the log's lines after that time.
  absl::StatusOr<v1::JobUpdate> Poll(const std::string& id, double after) const;

  Route route_;
  double patience_;
  std::shared_ptr<grpc::Channel> channel_;
  std::shared_ptr<std::atomic<bool>> has_answered_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace ddp
