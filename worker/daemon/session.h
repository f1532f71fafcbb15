#pragma once

#include <memory>
#include <mutex>

#include "ddp/v1/worker_service.grpc.pb.h"
#include "worker/daemon/identity.h"
#include "worker/daemon/trainer_process.h"

namespace ddp {

// One Attach stream: the worker's membership, and the trainers that it is told to run.
class Session {
 public:
  explicit Session(const Identity& identity) : identity_(identity) {}

  // Returns why the stream ended, once its trainer has. Call it on the main thread: a trainer
  // dies with the thread that started it.
  absl::Status Run(const std::shared_ptr<grpc::Channel>& channel);

  // From any thread.
  void Cancel() { context_.TryCancel(); }

  bool was_welcomed() const { return patience_.count() > 0; }

 private:
  absl::Status SayHello();
  void Serve();
  void StartTrainer(const v1::TrainerCommand& command);
  void EndTrainer();
  void Send(const v1::WorkerMessage& message);

  const Identity& identity_;
  grpc::ClientContext context_;
  std::mutex sending_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::WorkerMessage, v1::CoordinatorMessage>> stream_;
  TrainerProcess::Clock::duration patience_{};
  std::unique_ptr<TrainerProcess> trainer_;
};

}  // namespace ddp
