#include "client/api/coordinator_client.h"

#include <iostream>
#include <thread>

#include "common/artifact/artifact_stream.h"
#include "common/base/digest.h"
#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "ddp/v1/job_service.grpc.pb.h"

namespace ddp {
namespace {

using Jobs = v1::JobService;
using Tokens = v1::TokenService;

constexpr int kLargestPage = 1000;
constexpr auto kRetryPause = std::chrono::milliseconds(100);
constexpr size_t kSlowestBytesASecond = 100'000;
constexpr auto kCallTimeout = std::chrono::seconds(10);

template <typename Request>
Request About(const std::string& id) {
  Request request;
  request.set_id(Printable(id));
  return request;
}

}  // namespace

CoordinatorClient::CoordinatorClient(const Route& route, double patience)
    : route_(route), patience_(patience), channel_(DialCoordinator(route)) {}

absl::Status CoordinatorClient::Explain(const absl::Status& status) const {
  const std::string where = route_.endpoint.ToString();
  if (absl::IsUnimplemented(status)) {
    return absl::UnimplementedError(
        absl::StrCat("the server at ", where,
                     " does not know a call of ddpctl " DDP_VERSION
                     ". Upgrade the coordinator, or check the address."));
  }
  if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status)) return status;
  if (const std::string why = route_.Diagnose(status.message()); !why.empty())
    return absl::UnavailableError(
        absl::StrCat("cannot reach the coordinator at ", where, ": ", why, "."));
  return absl::UnavailableError(absl::StrCat("no coordinator answers at ", where,
                                             ". Start ddp-coordinator, point --coordinator or "
                                             "DDP_COORDINATOR at one, or submit with --local N."));
}

template <typename Service, typename Method, typename Request, typename Response>
absl::StatusOr<Response> CoordinatorClient::Call(Method method, const Request& request,
                                                 Response response) const {
  grpc::ClientContext context;
  const auto time_to_send = std::chrono::seconds(request.ByteSizeLong() / kSlowestBytesASecond);
  context.set_deadline(std::chrono::system_clock::now() + kCallTimeout + time_to_send);
  DDP_RETURN_IF_ERROR(
      Explain(FromGrpc((*Service::NewStub(channel_).*method)(&context, request, &response))));
  return response;
}

absl::StatusOr<v1::Job> CoordinatorClient::Submit(v1::SubmitJobRequest request) const {
  request.set_request_id(absl::StrCat(absl::Hex(RandomBits()), absl::Hex(RandomBits())));
  DDP_RETURN_IF_ERROR(Status().status());  // One that was never there is not worth waiting for.
  while (true) {
    absl::StatusOr<v1::Job> job = Call<Jobs>(&Jobs::Stub::SubmitJob, request, v1::Job());
    if (!absl::IsUnavailable(job.status())) return job;
    DDP_RETURN_IF_ERROR(AwaitReturn("submitting; `ddpctl jobs` will show whether the job arrived"));
  }
}

absl::Status CoordinatorClient::AwaitReturn(const std::string& during) const {
  const std::string news =
      absl::StrCat("lost the coordinator at ", route_.endpoint.ToString(), " while ", during);
  if (patience_ > 0) std::cerr << news << "; waiting for it to return\n";
  for (const Stopwatch watch; watch.Seconds() < patience_;
       std::this_thread::sleep_for(kRetryPause)) {
    if (absl::Status answer = Status().status(); !absl::IsUnavailable(answer)) return answer;
  }
  return absl::UnavailableError(news + ".");
}

absl::StatusOr<v1::Job> CoordinatorClient::Scale(const std::string& id, int least, int most) const {
  auto request = About<v1::ScaleJobRequest>(id);
  request.mutable_workers()->set_min(least);
  request.mutable_workers()->set_max(most);
  return Call<Jobs>(&Jobs::Stub::ScaleJob, request, v1::Job());
}

absl::StatusOr<v1::Job> CoordinatorClient::Pause(const std::string& id) const {
  return Call<Jobs>(&Jobs::Stub::PauseJob, About<v1::PauseJobRequest>(id), v1::Job());
}

absl::StatusOr<v1::Job> CoordinatorClient::Resume(const std::string& id) const {
  return Call<Jobs>(&Jobs::Stub::ResumeJob, About<v1::ResumeJobRequest>(id), v1::Job());
}

absl::StatusOr<v1::Worker> CoordinatorClient::Drain(const std::string& name, bool undo) const {
  v1::DrainWorkerRequest request;
  request.set_name(Printable(name));
  request.set_undo(undo);
  return Call<v1::ClusterService>(&v1::ClusterService::Stub::DrainWorker, request, v1::Worker());
}

absl::StatusOr<v1::Job> CoordinatorClient::Get(const std::string& id) const {
  return Call<Jobs>(&Jobs::Stub::GetJob, About<v1::GetJobRequest>(id), v1::Job());
}

absl::StatusOr<v1::Job> CoordinatorClient::Cancel(const std::string& id, bool interrupt) const {
  auto request = About<v1::CancelJobRequest>(id);
  request.set_interrupt(interrupt);
  return Call<Jobs>(&Jobs::Stub::CancelJob, request, v1::Job());
}

absl::StatusOr<v1::ListJobsResponse> CoordinatorClient::List() const {
  v1::ListJobsRequest request;
  request.set_page_size(kLargestPage);
  v1::ListJobsResponse all;
  do {
    DDP_ASSIGN_OR_RETURN(const v1::ListJobsResponse page,
                         Call<Jobs>(&Jobs::Stub::ListJobs, request, v1::ListJobsResponse()));
    all.mutable_jobs()->MergeFrom(page.jobs());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return all;
}

absl::StatusOr<v1::ListMetricsResponse> CoordinatorClient::Metrics(const std::string& id) const {
  auto request = About<v1::JobPageRequest>(id);
  request.set_page_size(kLargestPage);
  return Call<Jobs>(&Jobs::Stub::ListMetrics, request, v1::ListMetricsResponse());
}

absl::StatusOr<v1::ListEventsResponse> CoordinatorClient::LatestEvents(int count) const {
  v1::ListEventsRequest request;
  request.set_page_size(count);
  request.set_newest_first(true);
  return Call<v1::ClusterService>(&v1::ClusterService::Stub::ListEvents, request,
                                  v1::ListEventsResponse());
}

absl::StatusOr<v1::ParcelReceipt> CoordinatorClient::Upload(
    const std::vector<ArtifactFile>& files) const {
  DDP_RETURN_IF_ERROR(Status().status());  // Unlike the stream, this has a deadline.
  grpc::ClientContext context;
  v1::ParcelReceipt receipt;
  const auto stream = Jobs::NewStub(channel_)->UploadModel(&context, &receipt);
  absl::Status status =
      SendArtifact(files, [&](const v1::FileChunk& chunk) { return stream->Write(chunk); });
  stream->WritesDone();
  status.Update(Explain(FromGrpc(stream->Finish())));
  DDP_RETURN_IF_ERROR(status);
  return receipt;
}

absl::StatusOr<v1::ParcelReceipt> CoordinatorClient::Download(const std::string& id,
                                                              const std::string& folder) const {
  grpc::ClientContext context;
  const auto stream =
      Jobs::NewStub(channel_)->DownloadResults(&context, About<v1::GetJobRequest>(id));
  absl::StatusOr<v1::ParcelReceipt> receipt = UnpackStream(*stream, context, folder);
  DDP_RETURN_IF_ERROR(Explain(receipt.status()));
  return receipt;
}

absl::StatusOr<v1::Token> CoordinatorClient::CreateToken(const std::string& name,
                                                         v1::Token::Role role) const {
  v1::CreateTokenRequest request;
  request.set_name(Printable(name));
  request.set_role(role);
  return Call<Tokens>(&Tokens::Stub::CreateToken, request, v1::Token());
}

absl::StatusOr<v1::Token> CoordinatorClient::RevokeToken(const std::string& name) const {
  v1::RevokeTokenRequest request;
  request.set_name(Printable(name));
  return Call<Tokens>(&Tokens::Stub::RevokeToken, request, v1::Token());
}

absl::StatusOr<v1::ListTokensResponse> CoordinatorClient::ListTokens() const {
  return Call<Tokens>(&Tokens::Stub::ListTokens, v1::ListTokensRequest(), v1::ListTokensResponse());
}

absl::StatusOr<v1::ClusterStatus> CoordinatorClient::Status() const {
  return Call<v1::ClusterService>(&v1::ClusterService::Stub::GetClusterStatus,
                                  v1::GetClusterStatusRequest(), v1::ClusterStatus());
}

absl::StatusOr<v1::Job> CoordinatorClient::Watch(
    const std::string& id, const std::function<bool(const v1::JobUpdate&)>& on_update) const {
  DDP_ASSIGN_OR_RETURN(v1::Job job, Get(id));  // Unlike the stream, this has a deadline.
  const double submit_time = job.submit_time();
  for (double seen_until = 0;;) {
    grpc::ClientContext context;
    const auto stream = Jobs::NewStub(channel_)->WatchJob(&context, About<v1::WatchJobRequest>(id));
    const double repeats_until = seen_until;  // A new stream begins with the whole log.
    bool wanted = true;
    for (v1::JobUpdate update; wanted && stream->Read(&update);) {
      auto& log = *update.mutable_log();
      if (!log.empty()) seen_until = log.rbegin()->time();
      log.erase(log.begin(), std::find_if(log.begin(), log.end(), [&](const v1::LogLine& line) {
                  return line.time() > repeats_until;
                }));
      job = update.job();
      wanted = job.submit_time() == submit_time && on_update(update);
    }
    if (!wanted) context.TryCancel();
    const absl::Status ending = FromGrpc(stream->Finish());
    if (absl::IsNotFound(ending) || job.submit_time() != submit_time) {
      return absl::NotFoundError(absl::StrCat("the coordinator came back without job ", id,
                                              ". Start it with its earlier --state."));
    }
    if (!wanted || ending.ok()) return job;
    if (absl::IsResourceExhausted(ending)) return ending;
    DDP_RETURN_IF_ERROR(AwaitReturn("watching job " + id));
  }
}

}  // namespace ddp
