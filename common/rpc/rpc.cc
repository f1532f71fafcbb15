#include "common/rpc/rpc.h"

#include <cstdlib>

#include <grpc/support/log.h>
#include <grpcpp/create_channel.h>

namespace ddp {

std::shared_ptr<grpc::Channel> DialCoordinator(const Route& route) {
  const Endpoint& coordinator = route.endpoint;
  auto credentials = route.uses_tls() ? grpc::SslCredentials({.pem_root_certs = route.ca})
                                      : grpc::InsecureChannelCredentials();
  if (!route.token.empty())
    credentials =
        grpc::CompositeChannelCredentials(credentials, grpc::AccessTokenCredentials(route.token));
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // By default the pause between attempts grows to two minutes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMilliseconds);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetMaxReceiveMessageSize(-1);
  // The scheme keeps a host called "unix" or "xds" from being taken for one.
  return grpc::CreateCustomChannel(
      (coordinator.socket_path.empty() ? "dns:///" : "") + coordinator.ToString(), credentials,
      arguments);
}

void SilenceGrpcLog() {
  if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});
}

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace ddp
