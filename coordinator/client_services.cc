#include "coordinator/client_services.h"

#include "common/job_check.h"
#include "common/rpc.h"
#include "coordinator/hub.h"
#include "ddp/v1/job_service.grpc.pb.h"

namespace ddp {
namespace {

using Context = grpc::ServerContext;

// How soon a watch notices that its client has left.
constexpr auto kWatchPatience = std::chrono::milliseconds(200);

template <typename Response, typename Event>
grpc::Status Answer(Hub& hub, Response* response, const Event& event) {
  absl::StatusOr<Response> answer;
  hub.Apply([&](Cluster& cluster, Turn& turn) { answer = event(cluster, turn); });
  if (answer.ok()) *response = *answer;
  return ToGrpc(answer.status());
}

class JobService : public v1::JobService::Service {
 public:
  explicit JobService(Hub& hub) : hub_(hub) {}

  grpc::Status SubmitJob(Context* /*context*/, const v1::SubmitJobRequest* request,
                         v1::Job* job) override {
    return Answer(hub_, job,
                  [&](Cluster& cluster, Turn& turn) { return cluster.Submit(*request, turn); });
  }

  grpc::Status CancelJob(Context* /*context*/, const v1::CancelJobRequest* request,
                         v1::Job* job) override {
    return Answer(hub_, job, [&](Cluster& cluster, Turn& turn) {
      return cluster.Cancel(request->id(), turn);
    });
  }

  grpc::Status ScaleJob(Context* /*context*/, const v1::ScaleJobRequest* request,
                        v1::Job* job) override {
    return Answer(hub_, job, [&](Cluster& cluster, Turn& turn) {
      return cluster.Scale(request->id(), request->workers(), turn);
    });
  }

  grpc::Status PauseJob(Context* /*context*/, const v1::PauseJobRequest* request,
                        v1::Job* job) override {
    return Answer(hub_, job, [&](Cluster& cluster, Turn& turn) {
      return cluster.SetPaused(request->id(), true, turn);
    });
  }

  grpc::Status ResumeJob(Context* /*context*/, const v1::ResumeJobRequest* request,
                         v1::Job* job) override {
    return Answer(hub_, job, [&](Cluster& cluster, Turn& turn) {
      return cluster.SetPaused(request->id(), false, turn);
    });
  }

  grpc::Status GetJob(Context* /*context*/, const v1::GetJobRequest* request,
                      v1::Job* job) override {
    return Answer(hub_, job, [&](Cluster& cluster, Turn&) -> absl::StatusOr<v1::Job> {
      DDP_ASSIGN_OR_RETURN(const JobRun* run, cluster.Find(request->id()));
      return run->job();
    });
  }

  grpc::Status ListJobs(Context* /*context*/, const v1::ListJobsRequest* /*request*/,
                        v1::ListJobsResponse* response) override {
    response->mutable_jobs()->Swap(hub_.Status().mutable_jobs());
    return grpc::Status::OK;
  }

  grpc::Status WatchJob(Context* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::JobUpdate>* writer) override {
    for (Hub::Cursor cursor; !context->IsCancelled();) {
      const absl::StatusOr<v1::JobUpdate> update =
          hub_.AwaitUpdate(request->id(), cursor, kWatchPatience);
      if (!update.ok()) return ToGrpc(update.status());
      if (update->has_job() && !writer->Write(*update)) break;
      if (IsFinal(update->job().state())) return grpc::Status::OK;
    }
    return grpc::Status::CANCELLED;
  }

 private:
  Hub& hub_;
};

class ClusterService : public v1::ClusterService::Service {
 public:
  explicit ClusterService(Hub& hub) : hub_(hub) {}

  grpc::Status DrainWorker(Context* /*context*/, const v1::DrainWorkerRequest* request,
                           v1::Worker* worker) override {
    return Answer(hub_, worker, [&](Cluster& cluster, Turn& turn) {
      return cluster.Drain(request->name(), request->undo(), turn);
    });
  }

  grpc::Status GetClusterStatus(Context* /*context*/,
                                const v1::GetClusterStatusRequest* /*request*/,
                                v1::ClusterStatus* status) override {
    *status = hub_.Status();
    return grpc::Status::OK;
  }

 private:
  Hub& hub_;
};

}  // namespace

std::vector<std::unique_ptr<grpc::Service>> MakeClientServices(Hub& hub) {
  std::vector<std::unique_ptr<grpc::Service>> services;
  services.push_back(std::make_unique<JobService>(hub));
  services.push_back(std::make_unique<ClusterService>(hub));
  return services;
}

}  // namespace ddp
