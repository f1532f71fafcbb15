#include "worker/daemon/session.h"

#include <thread>

#include <absl/strings/str_replace.h>
#include <absl/synchronization/notification.h>
#include <spdlog/spdlog.h>

#include "common/rpc.h"
#include "common/text.h"

namespace ddp {
namespace {

constexpr int kHeartbeatsPerTimeout = 10;

// gRPC names its peer "ipv4:10.0.0.1:7470" or "ipv6:%5B::1%5D:7470".
absl::StatusOr<std::string> OwnAddressToward(const std::string& peer) {
  const std::string address =
      absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}});
  DDP_ASSIGN_OR_RETURN(const Endpoint endpoint, ParseEndpoint(address, kDefaultRpcPort));
  return SourceAddressFor(endpoint);
}

void LogExit(const std::string& job, const v1::TrainerExit& exit) {
  spdlog::info("job {}: {}{}{}", Printable(job), v1::TrainerExit::Cause_Name(exit.cause()),
               exit.error().empty() ? "" : ": ", Printable(exit.error()));
}

}  // namespace

absl::Status Session::Run(const std::shared_ptr<grpc::Channel>& channel) {
  const auto stub = v1::WorkerService::NewStub(channel);
  stream_ = stub->Attach(&context_);
  const absl::Status greeting = SayHello();
  if (!greeting.ok()) Cancel();
  if (v1::CoordinatorMessage first; stream_->Read(&first)) {
    const double seconds = std::clamp(first.welcome().heartbeat_timeout_seconds(), 0.1, 1e6);
    patience_ = absl::ToChronoNanoseconds(absl::Seconds(seconds));
    spdlog::info("joined the cluster as {}", identity_.hello.name());
    Serve();
  }
  const absl::Status ending = FromGrpc(stream_->Finish());
  return greeting.ok() || absl::IsUnavailable(ending) ? ending : greeting;
}

absl::Status Session::SayHello() {
  v1::WorkerMessage message;
  v1::Hello& hello = *message.mutable_hello() = identity_.hello;
  // The coordinator answers a new stream at once. Only then is the peer's address known.
  stream_->WaitForInitialMetadata();
  if (hello.address().empty()) {
    DDP_ASSIGN_OR_RETURN(*hello.mutable_address(),
                         Within("cannot tell this host's address; give --advertise",
                                OwnAddressToward(context_.peer())));
  }
  Send(message);
  return absl::OkStatus();
}

void Session::Serve() {
  absl::Notification ended;
  std::thread heartbeats([&] {
    const absl::Duration interval = absl::FromChrono(patience_) / kHeartbeatsPerTimeout;
    do {
      v1::WorkerMessage heartbeat;
      if (identity_.gpu_monitor) *heartbeat.mutable_gpu_health() = identity_.gpu_monitor->Latest();
      Send(heartbeat);
    } while (!ended.WaitForNotificationWithTimeout(interval));
  });
  for (v1::CoordinatorMessage message; stream_->Read(&message);) {
    if (message.command().has_start()) {
      StartTrainer(message.command());
    } else if (trainer_ != nullptr && message.has_command()) {
      trainer_->Tell(message.command());
    }
  }
  EndTrainer();
  ended.Notify();
  heartbeats.join();
}

void Session::StartTrainer(const v1::TrainerCommand& command) {
  EndTrainer();
  const v1::Assignment& assignment = command.start();
  spdlog::info("job {}: rank {} of {}", Printable(assignment.job_id()), assignment.rank(),
               assignment.world_size());
  const auto report = [this, job = assignment.job_id(),
                       generation = assignment.generation()](const v1::TrainerEvent& event) {
    if (event.has_exit()) LogExit(job, event.exit());
    v1::WorkerMessage message;
    message.mutable_report()->set_job_id(job);
    message.mutable_report()->set_generation(generation);
    *message.mutable_report()->mutable_event() = event;
    Send(message);
  };
  auto started = TrainerProcess::Start(identity_.trainer_command, patience_, report);
  if (started.ok()) {
    trainer_ = *std::move(started);
    trainer_->Tell(command);
    return;
  }
  v1::TrainerEvent failure;
  failure.mutable_exit()->set_cause(v1::TrainerExit::crashed);
  failure.mutable_exit()->set_error(Printable(started.status().message()));
  report(failure);
}

void Session::EndTrainer() {
  if (trainer_ == nullptr) return;
  v1::TrainerCommand command;
  command.mutable_stop()->set_outcome(v1::Job::failed);
  command.mutable_stop()->set_reason("worker " + identity_.hello.name() + " left the cluster");
  trainer_->Tell(command);
  trainer_.reset();
}

void Session::Send(const v1::WorkerMessage& message) {
  const std::lock_guard lock(sending_);
  stream_->Write(message);  // A broken stream ends the reader too.
}

}  // namespace ddp
