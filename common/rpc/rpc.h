#pragma once

#include <memory>

#include <grpcpp/channel.h>
#include <grpcpp/support/status.h>

#include "common/rpc/access.h"

namespace ddp {

// How often a client pings an open call, to notice a coordinator that vanished.
inline constexpr int kKeepaliveMilliseconds = 10'000;

// A direct connection to the coordinator: proxy variables do not apply.
std::shared_ptr<grpc::Channel> DialCoordinator(const Route& route);

// Drops gRPC's own log, which repeats what our errors say, unless GRPC_VERBOSITY is set.
void SilenceGrpcLog();

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace ddp
