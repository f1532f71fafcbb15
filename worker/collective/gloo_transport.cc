#include "worker/collective/gloo_transport.h"

#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

namespace ddp {
namespace {

constexpr auto kConnectTimeout = std::chrono::seconds(30);
// Heartbeats find dead peers. This is only for a cut between trainers whose workers both still
// reach the coordinator, so it must outlast any honest wait for a slow peer.
constexpr auto kTransferTimeout = std::chrono::minutes(10);

// Within one slot, Gloo matches a pair's sends and receives in order.
constexpr uint64_t kSlot = 0;

template <typename Action>
absl::Status Guarded(const Action& action) {
  try {
    action();
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return PeerLost(error.what());
  }
}

}  // namespace

// Gloo's thread must be done with the connections before their buffers go.
GlooTransport::~GlooTransport() {
  const bool interrupted = !sending_.empty() || !receiving_.empty();
  for (int peer = 0; interrupted && peer < context_->size; ++peer) {
    if (const auto& pair = context_->getPair(peer)) Guarded([&] { pair->close(); }).IgnoreError();
  }
}

absl::StatusOr<std::unique_ptr<GlooTransport>> GlooTransport::Join(const Membership& membership) {
  auto transport = std::make_unique<GlooTransport>();
  transport->host_ranks_ = membership.host_ranks;
  transport->over_ = membership.over;
  DDP_RETURN_IF_ERROR(transport->Listen(membership));
  DDP_RETURN_IF_ERROR(transport->Connect(membership));
  return transport;
}

absl::Status GlooTransport::Listen(const Membership& membership) {
  try {
    device_ = gloo::transport::tcp::CreateDevice(membership.address.c_str());
    context_ = device_->createContext(membership.rank, membership.size);
    context_->setTimeout(kConnectTimeout);
    for (int peer = 0; peer < membership.size; ++peer) {
      if (host_ranks_.contains(peer)) continue;
      const std::vector<char> address = context_->createPair(peer)->address().bytes();
      membership.mailbox->Send(peer, {address.begin(), address.end()});
    }
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return BadInput("rank ", membership.rank, " cannot listen on ", membership.address,
                    ". Give its worker --advertise with an address of one of the host's network ",
                    "interfaces. (", error.what(), ")");
  }
}

absl::Status GlooTransport::Connect(const Membership& membership) {
  for (int peer = 0; peer < membership.size; ++peer) {
    if (host_ranks_.contains(peer)) continue;
    DDP_ASSIGN_OR_RETURN(const std::string address, membership.mailbox->Receive(peer));
    gloo::transport::Pair& pair = *context_->getPair(peer);
    const std::stop_callback give_up(over_, [&] { Guarded([&] { pair.close(); }).IgnoreError(); });
    if (over_.stop_requested()) return GenerationOver();
    DDP_RETURN_IF_ERROR(Guarded([&] { pair.connect({address.begin(), address.end()}); }));
  }
  return absl::OkStatus();
}

absl::Status GlooTransport::Start(std::span<const HostTransfer> sends,
                                  std::span<const HostTransfer> receives) {
  return Guarded([&] {
    for (const auto& [peer, data] : receives) {
      if (host_ranks_.contains(peer)) continue;
      receiving_.push_back(context_->createUnboundBuffer(data.data(), data.size_bytes()));
      receiving_.back()->recv(peer, kSlot);
    }
    for (const auto& [peer, data] : sends) {
      if (host_ranks_.contains(peer)) continue;
      sending_.push_back(context_->createUnboundBuffer(data.data(), data.size_bytes()));
      sending_.back()->send(peer, kSlot);
    }
  });
}

absl::Status GlooTransport::Finish() {
  bool complete = true;
  DDP_RETURN_IF_ERROR(Guarded([&] {
    const std::stop_callback give_up(over_, [this] {
      for (const auto& buffer : receiving_) buffer->abortWaitRecv();
      for (const auto& buffer : sending_) buffer->abortWaitSend();
    });
    for (const auto& buffer : receiving_) complete = complete && buffer->waitRecv(kTransferTimeout);
    for (const auto& buffer : sending_) complete = complete && buffer->waitSend(kTransferTimeout);
  }));
  if (!complete) return GenerationOver();
  receiving_.clear();
  sending_.clear();
  return absl::OkStatus();
}

}  // namespace ddp
