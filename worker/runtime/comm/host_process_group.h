#pragma once

#include <memory>
#include <span>
#include <string>

#include "worker/runtime/comm/membership.h"

namespace ddp::runtime {

struct PeerBuffer {
  int peer = 0;
  std::span<float> data;
};

class ShmTransport;
class TcpTransport;

// Moves floats in host memory between the ranks of a generation: through shared memory within a
// host, and over TCP between hosts. It does no arithmetic. One thread at a time may use it.
class HostProcessGroup {
 public:
  // Every rank must call it.
  static absl::StatusOr<std::unique_ptr<HostProcessGroup>> Join(const Membership& membership);

  ~HostProcessGroup();

  // Returns when all transfers are complete. Those between two ranks match in order and size.
  absl::Status Exchange(std::span<const PeerBuffer> sends, std::span<const PeerBuffer> receives);

  std::string Describe() const;

 private:
  std::unique_ptr<ShmTransport> neighbours_;
  std::unique_ptr<TcpTransport> remote_;
  Range host_ranks_;
};

}  // namespace ddp::runtime
