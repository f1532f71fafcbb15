#include "worker/daemon/session.h"

#include <absl/strings/str_replace.h>
#include <spdlog/spdlog.h>

#include "common/rpc/rpc.h"
#include "common/service/systemd.h"

namespace ddp {
namespace {

constexpr int kHeartbeatsPerTimeout = 10;

// gRPC names its peer "ipv4:10.0.0.1:7470" or "ipv6:%5B::1%5D:7470".
absl::StatusOr<std::string> OwnAddressToward(const std::string& peer) {
  if (peer.starts_with("unix:")) return "127.0.0.1";
  const std::string address =
      absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}});
  DDP_ASSIGN_OR_RETURN(const Endpoint endpoint, ParseEndpoint(address, kDefaultRpcPort));
  return SourceAddressFor(endpoint);
}

}  // namespace

absl::Status Session::Run(const std::shared_ptr<grpc::Channel>& channel) {
  const auto stub = v1::WorkerService::NewStub(channel);
  stream_ = stub->Attach(&context_);
  // A broken stream ends the reader too.
  auto outbox = std::make_unique<Outbox>(
      [this](const v1::WorkerMessage& message) { stream_->Write(message); });
  const absl::Status greeting = SayHello(*outbox);
  if (!greeting.ok()) Cancel();
  if (v1::CoordinatorMessage first; stream_->Read(&first)) {
    welcomed_ = true;
    spdlog::info("joined the cluster as {}", identity_.hello.name());
    TellSystemd("STATUS=in the cluster as " + identity_.hello.name());
    Serve(first.welcome(), *outbox);
  }
  supervisor_.Disconnect();
  outbox = nullptr;
  const absl::Status ending = FromGrpc(stream_->Finish());
  return greeting.ok() || !absl::IsCancelled(ending) ? ending : greeting;
}

absl::Status Session::SayHello(Outbox& outbox) {
  v1::Hello hello = identity_.hello;
  // The coordinator answers a new stream at once. Only then is the peer's address known.
  stream_->WaitForInitialMetadata();
  if (hello.address().empty()) {
    DDP_ASSIGN_OR_RETURN(*hello.mutable_address(),
                         Within("cannot tell this host's address; give --advertise",
                                OwnAddressToward(context_.peer())));
  }
  supervisor_.Connect(hello, outbox);
  return absl::OkStatus();
}

void Session::Serve(const v1::Welcome& welcome, Outbox& outbox) {
  const Periodic heartbeats(
      absl::Seconds(welcome.heartbeat_timeout_seconds()) / kHeartbeatsPerTimeout, [&] {
        v1::WorkerMessage heartbeat;
        if (identity_.gpu_monitor)
          *heartbeat.mutable_gpu_health() = identity_.gpu_monitor->Latest();
        outbox.Post(heartbeat);
      });
  supervisor_.OnWelcome(welcome);
  for (v1::CoordinatorMessage message; stream_->Read(&message);)
    supervisor_.OnCommand(message.command());
}

}  // namespace ddp
