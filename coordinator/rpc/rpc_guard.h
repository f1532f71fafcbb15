#pragma once

#include <chrono>
#include <list>

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>

#include "coordinator/host/authorizer.h"

// What stands between the network and the RPCs.

namespace ddp::coordinator {

// Checks each call's token against the role that its method needs, before its message is read.
// A method that has no rule is refused.
std::shared_ptr<grpc::AuthMetadataProcessor> MakeAuthProcessor(const Authorizer& authorizer);

absl::StatusOr<Caller> CallerOf(const Authorizer& authorizer, const grpc::ServerContext& context);

// Each stream holds a thread, so there is a limit on their number and on how long one may block.
// Thread-safe.
class StreamPool {
 public:
  StreamPool(const Authorizer& authorizer, const char* what, size_t most)
      : authorizer_(authorizer), what_(what), most_(most) {}

  // Calls `serve`, which reports each sign of life to the function that it gets.
  using Alive = std::function<void()>;
  absl::Status Serve(grpc::ServerContext& context,
                     const std::function<absl::Status(const Caller&, const Alive&)>& serve);

  size_t size();
  // Cancels the streams that are stuck, or whose token was revoked. Call it every second.
  void Patrol();

 private:
  struct Stream {
    grpc::ServerContext* context;
    Caller caller;
    std::chrono::steady_clock::time_point last_sign;
  };

  const Authorizer& authorizer_;
  const char* const what_;
  const size_t most_;
  std::mutex mutex_;
  std::list<Stream> streams_;
};

}  // namespace ddp::coordinator
