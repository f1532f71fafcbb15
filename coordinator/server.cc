#include "coordinator/server.h"

#include <sys/resource.h>

#include <iostream>

#include <absl/synchronization/notification.h>
#include <absl/time/clock.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>

#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "common/job/job_check.h"
#include "common/job/json.h"
#include "common/job/shipped_folder.h"
#include "common/os/files.h"
#include "common/os/signals.h"
#include "common/rpc/rpc.h"
#include "common/service/systemd.h"
#include "coordinator/http/routes.h"
#include "coordinator/listeners.h"
#include "coordinator/rpc/client_services.h"
#include "coordinator/rpc/transfers.h"
#include "coordinator/rpc/worker_gateway.h"

namespace ddp::coordinator {
namespace {

constexpr char kNoState[] = ":memory:";

// Nobody could find a coordinator on a free port again, so it has nothing to remember.
std::string DefaultState(int port) {
  return port == 0 ? kNoState : absl::StrCat(StateFolder(), "/coordinator-", port, ".db");
}

// Each worker is a connection, and the usual soft limit is 1,024.
void AllowManyConnections() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void Configure(grpc::ServerBuilder& builder) {
  // Otherwise a second coordinator would share a busy port without an error.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(kLargestRequest);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 6 * kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kKeepaliveMilliseconds / 2);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10'000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 256);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(512).Resize(size_t{2} << 30));
}

std::shared_ptr<grpc::ServerCredentials> CredentialsFor(const Listeners& listeners,
                                                        const Authorizer& authorizer) {
  if (!listeners.tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({listeners.tls->key, listeners.tls->certificate});
  auto credentials = grpc::SslServerCredentials(options);
  credentials->SetAuthMetadataProcessor(MakeAuthProcessor(authorizer));
  return credentials;
}

// Until the jobs are loaded, nothing may go.
ArtifactStore::Judge JudgeOfArtifacts(std::optional<ClusterHost>& cluster_host) {
  using Need = ArtifactStore::Need;
  return [&cluster_host](const std::string& id, const std::string& job) {
    if (!cluster_host) return Need::kMust;
    return cluster_host->Ask([&](const Cluster& cluster) {
      if (cluster.NeedsUpload(id)) return Need::kMust;
      const absl::StatusOr<const Job*> run = cluster.Find(job);
      if (!run.ok()) return Need::kNone;
      // A worker hands its files in before it reports what they are.
      const bool is_open = !IsFinal((*run)->job().state());
      if (is_open && (!IsCheckpointArtifact(id) || (*run)->HasLeavers())) return Need::kMust;
      return !IsCheckpointArtifact(id) || (*run)->stored().checkpoint().artifact() == id
                 ? Need::kNice
                 : Need::kNone;
    });
  };
}

void Announce(const Listeners& listeners) {
  v1::CoordinatorAddresses addresses;
  addresses.set_grpc(listeners.rpc.ToString());
  if (listeners.web) addresses.set_http(listeners.web->ToString());
  std::cout << ToJson(addresses, JsonStyle::kOneLine) << std::endl;
  spdlog::info("gRPC on {}", addresses.grpc());
  if (listeners.web)
    spdlog::info("dashboard on {}://{}/", listeners.tls ? "https" : "http", addresses.http());
  TellSystemd("READY=1");
}

void AwaitStopSignal() {
  absl::Notification stop;
  const StopSignals signals([&](int) {
    if (!stop.HasBeenNotified()) stop.Notify();
  });
  stop.WaitForNotification();
}

absl::Status Serve(Listeners& listeners, Backend& backend, double linger) {
  AllowManyConnections();
  std::shared_ptr<HttpServer> http;
  if (listeners.web) {
    const bool only_local = !listeners.tokens && IsLoopback(listeners.web->host);
    DDP_ASSIGN_OR_RETURN(http, HttpServer::Start(*listeners.web, listeners.tls,
                                                 MakeHttpHandler(backend.cluster_host,
                                                                 backend.authorizer, only_local)));
  }
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Configure(builder);
  const std::string address = listeners.rpc.ToString();
  builder.AddListeningPort(address, CredentialsFor(listeners, backend.authorizer),
                           &listeners.rpc.port);
  const auto services = MakeClientServices(backend);
  for (const auto& service : services) builder.RegisterService(service.get());
  WorkerGateway gateway(backend, builder);
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr)
    return BadInput("cannot listen on ", address, ". Choose another address with --listen.");
  backend.cluster_host.Apply([](Cluster& cluster, EventContext& context) {
    cluster.OnTick(context);
  });  // It is ready now.
  gateway.Start();
  for (const char* name : {"JobService", "ClusterService", "TokenService", "WorkerService"})
    server->GetHealthCheckService()->SetServingStatus(absl::StrCat("ddp.v1.", name), true);

  const Periodic patrol(absl::Seconds(1), [&] {
    for (StreamPool* pool : {&backend.watchers, &backend.user_transfers, &backend.worker_transfers})
      pool->Patrol();
  });
  const Periodic sweep(absl::Minutes(1), [&] {
    if (const absl::Status swept = backend.artifacts.Sweep(); !swept.ok())
      spdlog::warn("{}", Printable(swept.message()));
  });
  Announce(listeners);
  const auto watchdog = FeedWatchdog([&] { return backend.cluster_host.IsTicking(); });
  AwaitStopSignal();
  TellSystemd("STOPPING=1");
  const auto has_a_job = [](const v1::Worker& worker) { return !worker.job_id().empty(); };
  for (const Stopwatch watch;
       watch.Seconds() < linger &&
       std::ranges::any_of(backend.cluster_host.Status().workers(), has_a_job);)
    absl::SleepFor(absl::Milliseconds(50));
  server->Shutdown(std::chrono::system_clock::now());
  gateway.Stop();
  return absl::OkStatus();
}

}  // namespace

absl::Status RunCoordinator(const CoordinatorOptions& options) {
  const std::optional<int64_t> room = ParseBytes(options.keep_bytes);
  if (!room)
    return BadInput("--keep-bytes is ", Quoted(options.keep_bytes),
                    ". Write a size, such as 20GB.");
  DDP_ASSIGN_OR_RETURN(Listeners listeners, Listeners::From(options));
  const std::string state =
      options.state.empty() ? DefaultState(listeners.rpc.port) : options.state;
  DDP_ASSIGN_OR_RETURN(StateStore store, StateStore::Open(state));
  std::optional<ClusterHost> loaded;
  DDP_ASSIGN_OR_RETURN(const auto artifacts,
                       ArtifactStore::Open(state == kNoState ? "" : state + ".files", *room,
                                           JudgeOfArtifacts(loaded)));
  DDP_RETURN_IF_ERROR(store.MoveFolders(std::bind_front(StoreFolder, std::ref(*artifacts))));
  DDP_ASSIGN_OR_RETURN(StoredCluster stored, store.Load());
  DDP_ASSIGN_OR_RETURN(const std::vector<v1::StoredToken> later_tokens, store.LoadTokens());
  ClusterHost& cluster_host =
      loaded.emplace(options.heartbeat_timeout, Retention{options.keep_jobs, options.keep_days},
                     std::move(store), std::move(stored));
  if (listeners.tokens)
    listeners.tokens->insert(listeners.tokens->end(), later_tokens.begin(), later_tokens.end());
  Authorizer authorizer =
      listeners.tokens
          ? Authorizer(*listeners.tokens, std::bind_front(&ClusterHost::SaveToken, &cluster_host))
          : Authorizer();
  Backend backend = {cluster_host, authorizer, *artifacts, state == kNoState ? "" : state};
  return Serve(listeners, backend, options.linger);
}

}  // namespace ddp::coordinator
