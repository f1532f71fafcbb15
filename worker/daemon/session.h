#pragma once

#include <memory>

#include "ddp/v1/worker_service.grpc.pb.h"
#include "worker/daemon/identity.h"
#include "worker/daemon/supervisor.h"

namespace ddp {

// One Attach stream: the worker's membership, from its hello to the stream's end.
class Session {
 public:
  Session(const Identity& identity, Supervisor& supervisor)
      : identity_(identity), supervisor_(supervisor) {}

  // Returns why the stream ended. Call it on the main thread.
  absl::Status Run(const std::shared_ptr<grpc::Channel>& channel);

  // From any thread.
  void Cancel() { context_.TryCancel(); }

  bool was_welcomed() const { return welcomed_; }

 private:
  absl::Status SayHello(Outbox& outbox);
  void Serve(const v1::Welcome& welcome, Outbox& outbox);

  const Identity& identity_;
  Supervisor& supervisor_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::WorkerMessage, v1::CoordinatorMessage>> stream_;
  bool welcomed_ = false;
};

}  // namespace ddp
