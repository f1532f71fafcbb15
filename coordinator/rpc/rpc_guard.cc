#include "coordinator/rpc/rpc_guard.h"

#include <grpcpp/security/auth_metadata_processor.h>

#include "common/rpc/rpc.h"

namespace ddp::coordinator {
namespace {

using Clock = std::chrono::steady_clock;
using Token = v1::Token;

constexpr auto kLongestStall = std::chrono::seconds(30);
constexpr char kHealthCheck[] = "/grpc.health.v1.Health/Check";

const std::map<std::string, Token::Role>& Rules() {
  static const std::map<std::string, Token::Role> kRules = {
      {"/ddp.v1.JobService/GetJob", Token::viewer},
      {"/ddp.v1.JobService/ListJobs", Token::viewer},
      {"/ddp.v1.JobService/ListMetrics", Token::viewer},
      {"/ddp.v1.JobService/ListLog", Token::viewer},
      {"/ddp.v1.JobService/WatchJob", Token::viewer},
      {"/ddp.v1.JobService/SubmitJob", Token::user},
      {"/ddp.v1.JobService/UploadModel", Token::user},
      {"/ddp.v1.JobService/DownloadResults", Token::user},
      {"/ddp.v1.JobService/CancelJob", Token::user},
      {"/ddp.v1.JobService/ScaleJob", Token::user},
      {"/ddp.v1.JobService/PauseJob", Token::user},
      {"/ddp.v1.JobService/ResumeJob", Token::user},
      {"/ddp.v1.JobService/MigrateJob", Token::user},
      {"/ddp.v1.JobService/GetStacks", Token::user},
      {"/ddp.v1.ClusterService/BackUp", Token::admin},
      {"/ddp.v1.ClusterService/GetClusterStatus", Token::viewer},
      {"/ddp.v1.ClusterService/ListWorkers", Token::viewer},
      {"/ddp.v1.ClusterService/ListEvents", Token::viewer},
      {"/ddp.v1.ClusterService/DrainWorker", Token::admin},
      {"/ddp.v1.TokenService/CreateToken", Token::admin},
      {"/ddp.v1.TokenService/ListTokens", Token::admin},
      {"/ddp.v1.TokenService/RevokeToken", Token::admin},
      {"/ddp.v1.WorkerService/Attach", Token::worker},
      {"/ddp.v1.WorkerService/FetchModel", Token::worker},
      {"/ddp.v1.WorkerService/StoreResults", Token::worker},
      {"/grpc.health.v1.Health/Watch", Token::viewer},
      {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Token::viewer},
      {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Token::viewer}};
  return kRules;
}

std::string ValueOf(const std::multimap<grpc::string_ref, grpc::string_ref>& metadata,
                    const char* key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? "" : std::string(found->second.data(), found->second.size());
}

class Doorkeeper : public grpc::AuthMetadataProcessor {
 public:
  explicit Doorkeeper(const Authorizer& authorizer) : authorizer_(authorizer) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& metadata, grpc::AuthContext* /*context*/,
                       OutputMetadata* /*consumed*/, OutputMetadata* /*response*/) override {
    const std::string method = ValueOf(metadata, ":path");
    if (method == kHealthCheck) return grpc::Status::OK;
    const auto rule = Rules().find(method);
    if (rule == Rules().end()) return {grpc::UNIMPLEMENTED, "there is no such method"};
    return ToGrpc(authorizer_.Admit(ValueOf(metadata, "authorization"), rule->second).status());
  }

 private:
  const Authorizer& authorizer_;
};

}  // namespace

std::shared_ptr<grpc::AuthMetadataProcessor> MakeAuthProcessor(const Authorizer& authorizer) {
  return std::make_shared<Doorkeeper>(authorizer);
}

absl::StatusOr<Caller> CallerOf(const Authorizer& authorizer, const grpc::ServerContext& context) {
  return authorizer.Admit(ValueOf(context.client_metadata(), "authorization"));
}

absl::Status StreamPool::Serve(
    grpc::ServerContext& context,
    const std::function<absl::Status(const Caller&, const Alive&)>& serve) {
  DDP_ASSIGN_OR_RETURN(const Caller caller, CallerOf(authorizer_, context));
  std::unique_lock lock(mutex_);
  if (streams_.size() == most_) {
    return absl::ResourceExhaustedError(absl::StrCat("the coordinator is at its limit of ", most_,
                                                     " ", what_, ". Try again later."));
  }
  const auto stream = streams_.insert(streams_.end(), {&context, caller, Clock::now()});
  lock.unlock();
  absl::Status ending = serve(caller, [&] {
    const std::lock_guard sign(mutex_);
    stream->last_sign = Clock::now();
  });
  lock.lock();
  streams_.erase(stream);
  return ending;
}

size_t StreamPool::size() {
  const std::lock_guard lock(mutex_);
  return streams_.size();
}

void StreamPool::Patrol() {
  const std::lock_guard lock(mutex_);
  for (const Stream& stream : streams_) {
    if (Clock::now() - stream.last_sign > kLongestStall || !authorizer_.Confirm(stream.caller).ok())
      stream.context->TryCancel();
  }
}

}  // namespace ddp::coordinator
