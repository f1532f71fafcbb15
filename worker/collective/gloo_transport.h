#pragma once

#include <memory>
#include <vector>

#include "worker/collective/host_group.h"

namespace gloo::transport {
class Context;
class Device;
class UnboundBuffer;
}  // namespace gloo::transport

namespace ddp {

// TCP connections to the ranks on other hosts. After an error it is unusable.
class GlooTransport {
 public:
  static absl::StatusOr<std::unique_ptr<GlooTransport>> Join(const Membership& membership);

  ~GlooTransport();

  // Begins the transfers whose peers are on other hosts, and skips the rest.
  absl::Status Start(std::span<const HostTransfer> sends, std::span<const HostTransfer> receives);
  absl::Status Finish();

 private:
  using Buffers = std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>>;

  absl::Status Listen(const Membership& membership);
  absl::Status Connect(const Membership& membership);

  Range host_ranks_;
  std::stop_token over_;
  std::shared_ptr<gloo::transport::Device> device_;
  std::shared_ptr<gloo::transport::Context> context_;
  Buffers sending_;
  Buffers receiving_;
};

}  // namespace ddp
