#include "client/api/coordinator_client.h"

#include <filesystem>
#include <iostream>

#include <absl/strings/match.h>
#include <absl/time/clock.h>

#include "common/artifact/artifact_stream.h"
#include "common/base/digest.h"
#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "common/job/job_check.h"
#include "ddp/v1/job_service.grpc.pb.h"

namespace ddp {
namespace {

using Jobs = v1::JobService;
using Nodes = v1::ClusterService;
using Tokens = v1::TokenService;

constexpr int kLargestPage = 1000;
constexpr double kFirstPauseSeconds = 0.05;
constexpr double kLongestPauseSeconds = 1;
constexpr double kSecondsToRestart = 2;
constexpr size_t kSlowestBytesASecond = 100'000;
constexpr auto kCallTimeout = std::chrono::seconds(10);

template <typename Request>
Request About(const std::string& id) {
  Request request;
  request.set_id(Printable(id));
  return request;
}

template <typename Request>
Request About(const std::string& id, bool force) {
  auto request = About<Request>(id);
  request.set_force(force);
  return request;
}

// Unlike a full queue or a message that is too large, these pass within moments.
bool IsAtALimit(const absl::Status& status) {
  return absl::IsResourceExhausted(status) &&
         (absl::StrContains(status.message(), "at its limit") ||
          absl::StrContains(status.message(), "Threadpool"));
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

absl::Status CoordinatorClient::Persist(const std::string& during,
                                        const std::function<absl::Status()>& attempt) const {
  const std::string news =
      absl::StrCat("lost the coordinator at ", route_.endpoint.ToString(), " while ", during);
  std::optional<Stopwatch> away;
  bool told_of_limit = false;
  for (double pause = kFirstPauseSeconds;; pause = std::min(2 * pause, kLongestPauseSeconds)) {
    const Stopwatch since_attempt;
    absl::Status status = Explain(attempt());
    if (IsAtALimit(status)) {
      away.reset();
      if (pause == kLongestPauseSeconds && !std::exchange(told_of_limit, true))
        std::cerr << "the coordinator is busy; waiting for a turn\n";
    } else if (!absl::IsUnavailable(status)) {
      return *has_answered_ = true, status;
    } else if (!*has_answered_) {
      if (!away) away = since_attempt;
      if (away->Seconds() > std::min(patience_, kSecondsToRestart)) return status;
    } else {
      if (!away && patience_ > 0) std::cerr << news << "; waiting for it to return\n";
      if (!away) away.emplace();
      if (away->Seconds() >= patience_) return absl::UnavailableError(news + ".");
    }
    // A crowd that was turned away together should not return together.
    absl::SleepFor(absl::Seconds(pause) * (0.5 + static_cast<double>(RandomBits() % 1000) / 2000));
  }
}

template <typename Service, typename Method, typename Request, typename Response>
absl::StatusOr<Response> CoordinatorClient::Call(Method method, const Request& request,
                                                 Response response,
                                                 const std::string& during) const {
  const auto time_to_send = std::chrono::seconds(request.ByteSizeLong() / kSlowestBytesASecond);
  DDP_RETURN_IF_ERROR(Persist(during, [&] {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + kCallTimeout + time_to_send);
    return FromGrpc((*Service::NewStub(channel_).*method)(&context, request, &response));
  }));
  return response;
}

absl::StatusOr<v1::Job> CoordinatorClient::Submit(v1::SubmitJobRequest request) const {
  request.set_request_id(absl::StrCat(absl::Hex(RandomBits()), absl::Hex(RandomBits())));
  DDP_RETURN_IF_ERROR(Greet());
  return Call<Jobs>(&Jobs::Stub::SubmitJob, request, v1::Job(),
                    "submitting; `ddpctl jobs` will show whether the job arrived");
}

// Unlike a stream, this has a deadline.
absl::Status CoordinatorClient::Greet() const {
  v1::ListWorkersRequest request;
  request.set_page_size(1);
  return *has_answered_
             ? absl::OkStatus()
             : Call<Nodes>(&Nodes::Stub::ListWorkers, request, v1::ListWorkersResponse()).status();
}

absl::StatusOr<v1::Job> CoordinatorClient::Scale(const std::string& id, int least, int most,
                                                 bool force) const {
  auto request = About<v1::ScaleJobRequest>(id, force);
  request.mutable_workers()->set_min(least);
  request.mutable_workers()->set_max(most);
  return Call<Jobs>(&Jobs::Stub::ScaleJob, request, v1::Job());
}

absl::StatusOr<v1::Job> CoordinatorClient::Pause(const std::string& id, bool force) const {
  return Call<Jobs>(&Jobs::Stub::PauseJob, About<v1::PauseJobRequest>(id, force), v1::Job());
}

absl::StatusOr<v1::Job> CoordinatorClient::Resume(const std::string& id, bool force) const {
  return Call<Jobs>(&Jobs::Stub::ResumeJob, About<v1::ResumeJobRequest>(id, force), v1::Job());
}

absl::StatusOr<v1::Job> CoordinatorClient::Migrate(const std::string& id, bool force) const {
  return Call<Jobs>(&Jobs::Stub::MigrateJob, About<v1::MigrateJobRequest>(id, force), v1::Job());
}

absl::StatusOr<v1::GetStacksResponse> CoordinatorClient::Stacks(const std::string& id) const {
  return Call<Jobs>(&Jobs::Stub::GetStacks, About<v1::GetJobRequest>(id), v1::GetStacksResponse());
}

absl::StatusOr<v1::Worker> CoordinatorClient::Drain(const std::string& name, bool undo,
                                                    bool force) const {
  v1::DrainWorkerRequest request;
  request.set_name(Printable(name));
  request.set_undo(undo);
  request.set_force(force);
  return Call<Nodes>(&Nodes::Stub::DrainWorker, request, v1::Worker());
}

absl::StatusOr<v1::Job> CoordinatorClient::Get(const std::string& id) const {
  return Call<Jobs>(&Jobs::Stub::GetJob, About<v1::GetJobRequest>(id), v1::Job());
}

absl::StatusOr<v1::Job> CoordinatorClient::Cancel(const std::string& id, bool interrupt) const {
  auto request = About<v1::CancelJobRequest>(id);
  request.set_interrupt(interrupt);
  return Call<Jobs>(&Jobs::Stub::CancelJob, request, v1::Job());
}

absl::StatusOr<v1::ListJobsResponse> CoordinatorClient::List(v1::ListJobsRequest request) const {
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
  return Call<Nodes>(&Nodes::Stub::ListEvents, request, v1::ListEventsResponse());
}

absl::StatusOr<v1::ParcelReceipt> CoordinatorClient::Upload(
    const std::vector<ArtifactFile>& files) const {
  DDP_RETURN_IF_ERROR(Greet());
  v1::ParcelReceipt receipt;
  DDP_RETURN_IF_ERROR(Persist("uploading the model", [&] {
    grpc::ClientContext context;
    const auto stream = Jobs::NewStub(channel_)->UploadModel(&context, &receipt);
    absl::Status status =
        SendArtifact(files, [&](const v1::FileChunk& chunk) { return stream->Write(chunk); });
    stream->WritesDone();
    status.Update(FromGrpc(stream->Finish()));
    return status;
  }));
  return receipt;
}

template <typename Open>
absl::StatusOr<v1::ParcelReceipt> CoordinatorClient::Fetch(const std::string& folder,
                                                           const Open& open) const {
  DDP_RETURN_IF_ERROR(Greet());
  absl::StatusOr<v1::ParcelReceipt> receipt;
  DDP_RETURN_IF_ERROR(Persist("downloading", [&] {
    std::error_code ignored;
    for (const std::string& name : ListFolder(folder))
      std::filesystem::remove_all(std::filesystem::path(folder) / name, ignored);
    grpc::ClientContext context;
    receipt = UnpackStream(*open(context), context, folder);
    return receipt.status();
  }));
  return receipt;
}

absl::StatusOr<v1::ParcelReceipt> CoordinatorClient::Download(const std::string& id,
                                                              const std::string& folder) const {
  return Fetch(folder, [&](grpc::ClientContext& context) {
    return Jobs::NewStub(channel_)->DownloadResults(&context, About<v1::GetJobRequest>(id));
  });
}

absl::StatusOr<v1::ParcelReceipt> CoordinatorClient::BackUp(const std::string& folder) const {
  return Fetch(folder, [&](grpc::ClientContext& context) {
    return Nodes::NewStub(channel_)->BackUp(&context, {});
  });
}

absl::StatusOr<v1::Token> CoordinatorClient::CreateToken(
    const v1::CreateTokenRequest& request) const {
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
  return Call<Nodes>(&Nodes::Stub::GetClusterStatus, v1::GetClusterStatusRequest(),
                     v1::ClusterStatus());
}

absl::StatusOr<v1::JobUpdate> CoordinatorClient::Poll(const std::string& id, double after) const {
  v1::JobUpdate update;
  DDP_ASSIGN_OR_RETURN(*update.mutable_job(), Get(id));
  auto request = About<v1::JobPageRequest>(id);
  request.set_newest_first(true);
  auto& log = *update.mutable_log();
  do {
    DDP_ASSIGN_OR_RETURN(const v1::ListLogResponse page,
                         Call<Jobs>(&Jobs::Stub::ListLog, request, v1::ListLogResponse()));
    log.MergeFrom(page.lines());
    request.set_page_token(page.next_page_token());
    request.set_page_size(kLargestPage);
  } while (!request.page_token().empty() && log.rbegin()->time() > after);
  std::reverse(log.pointer_begin(), log.pointer_end());
  return update;
}

absl::StatusOr<v1::Job> CoordinatorClient::Watch(
    const std::string& id, const std::function<bool(const v1::JobUpdate&)>& on_update) const {
  DDP_ASSIGN_OR_RETURN(v1::Job job, Get(id));  // Unlike the stream, this has a deadline.
  const double submit_time = job.submit_time();
  double seen_until = 0;
  bool wanted = true;
  const auto take = [&](v1::JobUpdate& update, double repeats_until) {
    auto& log = *update.mutable_log();
    if (!log.empty()) seen_until = log.rbegin()->time();
    log.erase(log.begin(), std::find_if(log.begin(), log.end(), [&](const v1::LogLine& line) {
                return line.time() > repeats_until;
              }));
    job = update.job();
    wanted = job.submit_time() == submit_time && on_update(update);
  };
  absl::Status ending;
  while (true) {
    grpc::ClientContext context;
    const auto stream = Jobs::NewStub(channel_)->WatchJob(&context, About<v1::WatchJobRequest>(id));
    const double repeats_until = seen_until;  // A new stream begins with the whole log.
    for (v1::JobUpdate update; wanted && stream->Read(&update);) take(update, repeats_until);
    if (!wanted) context.TryCancel();
    ending = FromGrpc(stream->Finish());
    if (!wanted || ending.ok() || absl::IsNotFound(ending)) break;
    if (IsAtALimit(
            ending)) {  // There is no room for another watcher, so this one asks now and then.
      DDP_ASSIGN_OR_RETURN(v1::JobUpdate update, Poll(id, seen_until));
      take(update, seen_until);
      if (!wanted || IsFinal(job.state())) break;
      absl::SleepFor(absl::Seconds(kLongestPauseSeconds));
      continue;
    }
    ending = Call<Jobs>(&Jobs::Stub::GetJob, About<v1::GetJobRequest>(id), v1::Job(),
                        "watching job " + id)
                 .status();
    if (absl::IsNotFound(ending)) break;
    DDP_RETURN_IF_ERROR(ending);
    absl::SleepFor(absl::Seconds(kFirstPauseSeconds));
  }
  if (!absl::IsNotFound(ending) && job.submit_time() == submit_time) return job;
  return absl::NotFoundError(absl::StrCat("the coordinator came back without job ", id,
                                          ". Start it with its earlier --state."));
}

}  // namespace ddp
