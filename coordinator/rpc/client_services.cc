#include "coordinator/rpc/client_services.h"

#include <thread>

#include <spdlog/spdlog.h>

#include "common/base/stopwatch.h"
#include "common/job/job_check.h"
#include "common/job/shipped_folder.h"
#include "common/rpc/rpc.h"
#include "coordinator/rpc/transfers.h"
#include "ddp/v1/job_service.grpc.pb.h"

namespace ddp::coordinator {
namespace {

using Context = grpc::ServerContext;
using JobEvent = std::function<absl::StatusOr<v1::Job>(Cluster&, EventContext&)>;

// How soon a watch notices that its client has left.
constexpr auto kWatchPatience = std::chrono::milliseconds(500);
// Each further watcher slows them all, up to a point, so that a crowd costs little more than one.
constexpr auto kPauseAWatcher = std::chrono::milliseconds(50);
constexpr int64_t kLargestCountedCrowd = 20;
constexpr double kSecondsForStacks = 3;

template <typename Response>
grpc::Status Answer(absl::StatusOr<Response> answer, Response* response) {
  if (!answer.ok()) return ToGrpc(answer.status());
  *response = *std::move(answer);
  return grpc::Status::OK;
}

class JobService : public v1::JobService::Service {
 public:
  explicit JobService(Backend& backend) : backend_(backend) {}

  grpc::Status SubmitJob(Context* context, const v1::SubmitJobRequest* request,
                         v1::Job* job) override {
    return Answer(Submit(*context, *request), job);
  }

  grpc::Status CancelJob(Context* context, const v1::CancelJobRequest* request,
                         v1::Job* job) override {
    return Answer(Steer(*context, request->id(),
                        [&](Cluster& cluster, EventContext& event_context) {
                          return cluster.Cancel(request->id(), event_context, request->interrupt());
                        }),
                  job);
  }

  grpc::Status ScaleJob(Context* context, const v1::ScaleJobRequest* request,
                        v1::Job* job) override {
    return Answer(Steer(*context, request->id(),
                        [&](Cluster& cluster, EventContext& event_context) {
                          return cluster.Scale(request->id(), request->workers(), event_context,
                                               request->force());
                        }),
                  job);
  }

  grpc::Status PauseJob(Context* context, const v1::PauseJobRequest* request,
                        v1::Job* job) override {
    return Answer(Steer(*context, request->id(),
                        [&](Cluster& cluster, EventContext& event_context) {
                          return cluster.SetPaused(request->id(), true, event_context,
                                                   request->force());
                        }),
                  job);
  }

  grpc::Status ResumeJob(Context* context, const v1::ResumeJobRequest* request,
                         v1::Job* job) override {
    return Answer(Steer(*context, request->id(),
                        [&](Cluster& cluster, EventContext& event_context) {
                          return cluster.SetPaused(request->id(), false, event_context,
                                                   request->force());
                        }),
                  job);
  }

  grpc::Status MigrateJob(Context* context, const v1::MigrateJobRequest* request,
                          v1::Job* job) override {
    return Answer(Steer(*context, request->id(),
                        [&](Cluster& cluster, EventContext& event_context) {
                          return cluster.Migrate(request->id(), event_context, request->force());
                        }),
                  job);
  }

  grpc::Status GetStacks(Context* context, const v1::GetJobRequest* request,
                         v1::GetStacksResponse* response) override {
    const absl::StatusOr<v1::Job> asked =
        Steer(*context, request->id(), [&](Cluster& cluster, EventContext& event_context) {
          return cluster.AskWhere(request->id(), event_context);
        });
    if (!asked.ok()) return ToGrpc(asked.status());
    const auto collect = [&, watch = Stopwatch()](const Cluster& cluster) {
      const absl::StatusOr<const Job*> run = cluster.Find(request->id());
      if (run.ok() && !(*run)->HasAllStacks() && watch.Seconds() < kSecondsForStacks) return false;
      if (run.ok()) *response = (*run)->Stacks();
      return true;
    };
    while (!backend_.cluster_host.Ask(collect)) std::this_thread::sleep_for(kPauseAWatcher);
    return grpc::Status::OK;
  }

  grpc::Status GetJob(Context* /*context*/, const v1::GetJobRequest* request,
                      v1::Job* response) override {
    return Answer(backend_.cluster_host.GetJob(*request), response);
  }

  grpc::Status ListJobs(Context* /*context*/, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return Answer(backend_.cluster_host.ListJobs(*request), response);
  }

  grpc::Status ListMetrics(Context* /*context*/, const v1::JobPageRequest* request,
                           v1::ListMetricsResponse* response) override {
    return Answer(backend_.cluster_host.ListMetrics(*request), response);
  }

  grpc::Status ListLog(Context* /*context*/, const v1::JobPageRequest* request,
                       v1::ListLogResponse* response) override {
    return Answer(backend_.cluster_host.ListLog(*request), response);
  }

  grpc::Status UploadModel(Context* context, grpc::ServerReader<v1::FileChunk>* reader,
                           v1::ParcelReceipt* receipt) override {
    return ToGrpc(ReceiveModel(backend_, *context, *reader, *receipt));
  }

  grpc::Status DownloadResults(Context* context, const v1::GetJobRequest* request,
                               ChunkWriter* writer) override {
    return ToGrpc(SendResults(backend_, *context, request->id(), *writer));
  }

  grpc::Status WatchJob(Context* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::JobUpdate>* writer) override {
    return ToGrpc(backend_.watchers.Serve(*context, [&](const Caller&,
                                                        const StreamPool::Alive& alive) {
      for (ClusterHost::Cursor cursor; !context->IsCancelled(); alive()) {
        DDP_ASSIGN_OR_RETURN(
            const v1::JobUpdate update,
            backend_.cluster_host.AwaitUpdate(request->id(), cursor, kWatchPatience));
        if (update.has_job() && !writer->Write(update)) break;
        if (IsFinal(update.job().state())) return absl::OkStatus();
        std::this_thread::sleep_for(
            kPauseAWatcher * std::min<int64_t>(static_cast<int64_t>(backend_.watchers.size()) - 1,
                                               kLargestCountedCrowd));
      }
      return absl::CancelledError();
    }));
  }

 private:
  absl::StatusOr<v1::Job> Apply(const JobEvent& event) {
    absl::StatusOr<v1::Job> job;
    backend_.cluster_host.Apply([&](Cluster& cluster, EventContext& event_context) {
      job = event(cluster, event_context);
    });
    return job.ok() ? Shown(*std::move(job)) : job;
  }

  absl::StatusOr<v1::Job> Submit(const Context& context, const v1::SubmitJobRequest& request) {
    DDP_ASSIGN_OR_RETURN(const Caller caller, CallerOf(backend_.authorizer, context));
    if (!request.upload_id().empty())
      DDP_RETURN_IF_ERROR(CheckUpload(backend_, request.upload_id()));
    const auto is_repeat = [&](const Cluster& cluster) {
      return cluster.FindRepeated(request, caller.name) != nullptr;
    };
    std::string folder_id;
    if (request.has_folder() && !backend_.cluster_host.Ask(is_repeat)) {
      DDP_RETURN_IF_ERROR(CheckShippedFolder(request.folder()));
      DDP_ASSIGN_OR_RETURN(folder_id,
                           StoreFolder(backend_.artifacts, request.folder().SerializeAsString()));
    }
    absl::StatusOr<v1::Job> job = Apply([&](Cluster& cluster, EventContext& event_context) {
      return cluster.Submit(
          request, event_context,
          {caller.name, caller.role == v1::Token::admin, caller.max_priority, caller.max_workers},
          folder_id);
    });
    if (!job.ok() && !folder_id.empty()) backend_.artifacts.Discard(folder_id).IgnoreError();
    return job;
  }

  absl::StatusOr<v1::Job> Steer(const Context& context, const std::string& id,
                                const JobEvent& event) {
    DDP_ASSIGN_OR_RETURN(const Caller caller, CallerOf(backend_.authorizer, context));
    DDP_ASSIGN_OR_RETURN(const v1::StoredJob row, backend_.cluster_host.FindJob(id));
    DDP_RETURN_IF_ERROR(CheckOwns(caller, row.job()));
    return Apply(event);
  }

  Backend& backend_;
};

class ClusterService : public v1::ClusterService::Service {
 public:
  explicit ClusterService(Backend& backend) : backend_(backend) {}

  grpc::Status DrainWorker(Context* /*context*/, const v1::DrainWorkerRequest* request,
                           v1::Worker* worker) override {
    absl::StatusOr<v1::Worker> drained;
    backend_.cluster_host.Apply([&](Cluster& cluster, EventContext& event_context) {
      drained = cluster.Drain(request->name(), request->undo(), event_context, request->force());
    });
    return Answer(drained, worker);
  }

  grpc::Status BackUp(Context* context, const v1::BackUpRequest* /*request*/,
                      ChunkWriter* writer) override {
    return ToGrpc(SendBackup(backend_, *context, *writer));
  }

  grpc::Status GetClusterStatus(Context* /*context*/, const v1::GetClusterStatusRequest* request,
                                v1::ClusterStatus* response) override {
    return Answer(backend_.cluster_host.GetClusterStatus(*request), response);
  }

  grpc::Status ListWorkers(Context* /*context*/, const v1::ListWorkersRequest* request,
                           v1::ListWorkersResponse* response) override {
    return Answer(backend_.cluster_host.ListWorkers(*request), response);
  }

  grpc::Status ListEvents(Context* /*context*/, const v1::ListEventsRequest* request,
                          v1::ListEventsResponse* response) override {
    return Answer(backend_.cluster_host.ListEvents(*request), response);
  }

 private:
  Backend& backend_;
};

class TokenService : public v1::TokenService::Service {
 public:
  explicit TokenService(Backend& backend) : backend_(backend) {}

  grpc::Status CreateToken(Context* context, const v1::CreateTokenRequest* request,
                           v1::Token* token) override {
    return Answer(Logged(*context, "created",
                         backend_.authorizer.Create(*request, backend_.cluster_host.Now())),
                  token);
  }

  grpc::Status RevokeToken(Context* context, const v1::RevokeTokenRequest* request,
                           v1::Token* token) override {
    return Answer(Logged(*context, "revoked", backend_.authorizer.Revoke(request->name())), token);
  }

  grpc::Status ListTokens(Context* /*context*/, const v1::ListTokensRequest* /*request*/,
                          v1::ListTokensResponse* list) override {
    return Answer(backend_.authorizer.List(), list);
  }

 private:
  absl::StatusOr<v1::Token> Logged(const Context& context, const char* deed,
                                   absl::StatusOr<v1::Token> token) {
    if (token.ok()) {
      spdlog::info("{} {} the {} token of {}",
                   CallerOf(backend_.authorizer, context).value_or(Caller{token->name()}).name,
                   deed, v1::Token::Role_Name(token->role()), token->name());
    }
    return token;
  }

  Backend& backend_;
};

}  // namespace

std::vector<std::unique_ptr<grpc::Service>> MakeClientServices(Backend& backend) {
  std::vector<std::unique_ptr<grpc::Service>> services;
  services.push_back(std::make_unique<JobService>(backend));
  services.push_back(std::make_unique<ClusterService>(backend));
  services.push_back(std::make_unique<TokenService>(backend));
  return services;
}

}  // namespace ddp::coordinator
