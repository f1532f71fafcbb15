#include "coordinator/server.h"

#include <sys/resource.h>

#include <iostream>

#include <absl/synchronization/notification.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>

#include "common/files.h"
#include "common/json.h"
#include "common/rpc.h"
#include "common/shipped_folder.h"
#include "common/signals.h"
#include "coordinator/client_services.h"
#include "coordinator/http_server.h"
#include "coordinator/worker_gateway.h"

namespace ddp {
namespace {

absl::StatusOr<Endpoint> FreeEndpoint(const std::string& flag, const std::string& text,
                                      int default_port) {
  DDP_ASSIGN_OR_RETURN(Endpoint endpoint, Within(flag, ParseEndpoint(text, default_port)));
  if (!endpoint.socket_path.empty()) return endpoint;
  if (const absl::Status free = CheckCanListen(endpoint); !free.ok()) {
    return BadInput(free.message(), ". Choose another address with ", flag,
                    ", or stop what holds this one.");
  }
  if (!IsLoopback(endpoint.host) && endpoint.host != "localhost") {
    spdlog::warn("{} {} is open to the network, without authentication or encryption", flag, text);
  }
  return endpoint;
}

// Nobody could find a coordinator on a free port again, so it has nothing to remember.
std::string DefaultState(int port) {
  return port == 0 ? ":memory:" : absl::StrCat(StateFolder(), "/coordinator-", port, ".db");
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
}

void AwaitStopSignal() {
  absl::Notification stop;
  const StopSignals signals([&](int) {
    if (!stop.HasBeenNotified()) stop.Notify();
  });
  stop.WaitForNotification();
}

}  // namespace

absl::Status RunCoordinator(const CoordinatorOptions& options) {
  DDP_ASSIGN_OR_RETURN(Endpoint rpc, FreeEndpoint("--listen", options.listen, kDefaultRpcPort));
  std::optional<Endpoint> web;
  if (options.http != "off") {
    DDP_ASSIGN_OR_RETURN(web, FreeEndpoint("--http", options.http, kDefaultHttpPort));
    if (!web->socket_path.empty()) return BadInput("--http takes HOST:PORT or off.");
  }
  DDP_ASSIGN_OR_RETURN(Store store,
                       Store::Open(options.state.empty() ? DefaultState(rpc.port) : options.state));
  DDP_ASSIGN_OR_RETURN(StoredCluster stored, store.Load());
  Hub hub(options.heartbeat_timeout, std::move(store), std::move(stored));
  std::unique_ptr<HttpServer> http;
  if (web) {
    DDP_ASSIGN_OR_RETURN(http, HttpServer::Start(hub, *web));
  }

  AllowManyConnections();
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Configure(builder);
  int port = 0;
  builder.AddListeningPort(rpc.ToString(), grpc::InsecureServerCredentials(), &port);
  const auto services = MakeClientServices(hub);
  for (const auto& service : services) builder.RegisterService(service.get());
  WorkerGateway gateway(hub, builder);
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr)
    return BadInput("cannot listen on ", rpc.ToString(), ". Choose another address with --listen.");
  gateway.Start();
  for (const char* name : {"ddp.v1.JobService", "ddp.v1.ClusterService", "ddp.v1.WorkerService"}) {
    server->GetHealthCheckService()->SetServingStatus(name, true);
  }

  rpc.port = port;
  v1::CoordinatorAddresses addresses;
  addresses.set_grpc(rpc.ToString());
  if (web) addresses.set_http(web->ToString());
  std::cout << ToJson(addresses, JsonStyle::kOneLine) << std::endl;
  spdlog::info("gRPC on {}", addresses.grpc());
  if (web) spdlog::info("status on http://{}/v1/status", addresses.http());

  AwaitStopSignal();
  server->Shutdown(std::chrono::system_clock::now());
  return absl::OkStatus();
}

}  // namespace ddp
