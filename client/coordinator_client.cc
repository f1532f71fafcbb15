#include "client/coordinator_client.h"

#include "common/rpc.h"
#include "common/text.h"
#include "ddp/v1/job_service.grpc.pb.h"

namespace ddp {
namespace {

using Jobs = v1::JobService;

constexpr auto kCallTimeout = std::chrono::seconds(10);

absl::Status Explain(const grpc::Status& status, const Endpoint& coordinator) {
  const absl::Status plain = FromGrpc(status);
  if (!absl::IsUnavailable(plain) && !absl::IsDeadlineExceeded(plain) &&
      !absl::IsUnimplemented(plain))
    return plain;
  return absl::UnavailableError(absl::StrCat("no coordinator answers at ", coordinator.ToString(),
                                             ". Start ddp-coordinator, point --coordinator or "
                                             "DDP_COORDINATOR at one, or submit with --local N."));
}

template <typename Request>
Request About(const std::string& id) {
  Request request;
  request.set_id(Printable(id));
  return request;
}

}  // namespace

CoordinatorClient::CoordinatorClient(const Endpoint& coordinator)
    : coordinator_(coordinator), channel_(DialCoordinator(coordinator)) {}

template <typename Service, typename Method, typename Request, typename Response>
absl::StatusOr<Response> CoordinatorClient::Call(Method method, const Request& request,
                                                 Response response) const {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kCallTimeout);
  DDP_RETURN_IF_ERROR(
      Explain((*Service::NewStub(channel_).*method)(&context, request, &response), coordinator_));
  return response;
}

absl::StatusOr<v1::Job> CoordinatorClient::Submit(const v1::JobSpec& spec) const {
  v1::SubmitJobRequest request;
  *request.mutable_spec() = spec;
  return Call<Jobs>(&Jobs::Stub::SubmitJob, request, v1::Job());
}

absl::StatusOr<v1::Job> CoordinatorClient::Get(const std::string& id) const {
  return Call<Jobs>(&Jobs::Stub::GetJob, About<v1::GetJobRequest>(id), v1::Job());
}

absl::StatusOr<v1::Job> CoordinatorClient::Cancel(const std::string& id) const {
  return Call<Jobs>(&Jobs::Stub::CancelJob, About<v1::CancelJobRequest>(id), v1::Job());
}

absl::StatusOr<v1::ListJobsResponse> CoordinatorClient::List() const {
  return Call<Jobs>(&Jobs::Stub::ListJobs, v1::ListJobsRequest(), v1::ListJobsResponse());
}

absl::StatusOr<v1::ClusterStatus> CoordinatorClient::Status() const {
  return Call<v1::ClusterService>(&v1::ClusterService::Stub::GetClusterStatus,
                                  v1::GetClusterStatusRequest(), v1::ClusterStatus());
}

absl::StatusOr<v1::Job> CoordinatorClient::Watch(
    const std::string& id, const std::function<bool(const v1::JobUpdate&)>& on_update) const {
  DDP_RETURN_IF_ERROR(Get(id).status());  // Unlike the stream, this has a deadline.
  grpc::ClientContext context;
  const auto stream = Jobs::NewStub(channel_)->WatchJob(&context, About<v1::WatchJobRequest>(id));
  v1::Job job;
  for (v1::JobUpdate update; stream->Read(&update);) {
    job = update.job();
    if (on_update(update)) continue;
    context.TryCancel();
    stream->Finish();
    return job;
  }
  if (stream->Finish().ok()) return job;
  return absl::UnavailableError(absl::StrCat("lost the coordinator at ", coordinator_.ToString(),
                                             " while watching job ", id, "."));
}

}  // namespace ddp
