#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <vector>

#include "common/os/files.h"
#include "worker/runtime/comm/process_group.h"

namespace ddp::runtime {

// Moves data to and from the ranks on other hosts, on the caller's thread. After an error it is
// unusable.
class TcpTransport {
 public:
  static absl::StatusOr<std::unique_ptr<TcpTransport>> Join(const Membership& membership);

  // Completes the transfers whose peers are on other hosts, and skips the rest.
  absl::Status Exchange(std::span<const PeerBuffer> sends, std::span<const PeerBuffer> receives);

 private:
  // What is left to move one way on one connection.
  struct Lane {
    std::vector<iovec> parts;
    size_t next = 0;
  };

  // Returns whether anything moved.
  absl::StatusOr<bool> Advance(size_t peer, bool sending);
  std::optional<int> FindSilentPeer() const;

  std::vector<UniqueFd> links_;
  std::stop_token over_;
  double cut_seconds_ = 0;
  UniqueFd alarm_;
  // Kept between calls so that a step allocates nothing.
  std::vector<Lane> lanes_;  // By peer: in, then out.
  std::vector<pollfd> waiting_;
};

}  // namespace ddp::runtime
