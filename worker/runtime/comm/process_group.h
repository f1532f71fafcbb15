#pragma once

#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "worker/runtime/comm/membership.h"

namespace ddp::runtime {

struct PeerBuffer {
  int peer = 0;
  std::span<std::byte> data;
};

// Moves bytes in host memory between the ranks of one generation. It does no arithmetic. One thread
// at a time may use it, and after an error it is of no more use.
class ProcessGroup {
 public:
  explicit ProcessGroup(const Membership& membership)
      : hosts_(membership.size),
        rank_(membership.rank),
        size_(membership.size),
        host_ranks_(membership.host_ranks),
        over_(membership.over) {}
  virtual ~ProcessGroup() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  Range host_ranks() const { return host_ranks_; }
  bool is_on_one_host() const { return host_ranks_.size() == size_; }
  const std::stop_token& over() const { return over_; }

  std::vector<int> AllRanks() const {
    std::vector<int> ranks(size_);
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }

  // For each of `ranks`, the first rank on its host.
  std::vector<int> HostsOf(std::span<const int> ranks) const {
    std::vector<int> hosts;
    for (const int rank : ranks) hosts.push_back(hosts_[rank]);
    return hosts;
  }

  // Zeroed memory of a rank on this host, which all of the host's ranks see. Pages take room only
  // once they are written. Empty if the rank has its host to itself.
  virtual std::span<std::byte> BoardOf(int /*rank*/) const { return {}; }

  // Returns when all transfers are complete. What one rank sends to another is one stream, so the
  // two may cut it into buffers differently.
  virtual absl::Status Exchange(std::span<const PeerBuffer> sends,
                                std::span<const PeerBuffer> receives) = 0;

  // How the bytes travel, for people.
  virtual std::string Describe() const = 0;

 protected:
  std::vector<int> hosts_;

 private:
  int rank_;
  int size_;
  Range host_ranks_;
  std::stop_token over_;
};

}  // namespace ddp::runtime
