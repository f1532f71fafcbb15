#include "coordinator/placement.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "common/endpoint.h"

namespace ddp {
namespace {

using Seats = std::vector<const Seat*>;

// Enough workers first, then GPUs, then more workers.
auto Merit(const v1::JobSpec& spec, const Seats& pool) {
  const bool enough = std::ssize(pool) >= spec.workers().min();
  return std::tuple(enough, enough && pool[0]->hello.device().kind() == "cuda", pool.size());
}

Seats BestPool(const v1::JobSpec& spec, const Seats& candidates) {
  std::map<std::string, Seats> pools;
  for (const Seat* seat : candidates) {
    const v1::Device& device = seat->hello.device();
    if (spec.device() != "auto" && spec.device() != device.kind()) continue;
    // Even a mix stays within one kind, since the kinds have different collectives.
    pools[spec.mix_fingerprints() ? device.kind() : device.fingerprint()].push_back(seat);
  }
  Seats best;
  for (auto& [key, pool] : pools) {
    if (best.empty() || Merit(spec, pool) > Merit(spec, best)) best = std::move(pool);
  }
  return best;
}

}  // namespace

Seats Place(const v1::JobSpec& spec, const Seats& candidates) {
  Seats seats = BestPool(spec, candidates);
  std::map<std::string, int> on_host;
  for (const Seat* seat : seats) ++on_host[seat->hello.host_id()];
  const auto order = [&](const Seat* seat) {
    const v1::Hello& hello = seat->hello;
    return std::tuple<int, const std::string&, const std::string&, const std::string&>(
        -on_host[hello.host_id()], hello.host(), hello.host_id(), hello.name());
  };
  std::sort(seats.begin(), seats.end(),
            [&](const Seat* a, const Seat* b) { return order(a) < order(b); });
  seats.resize(std::min<size_t>(seats.size(), spec.workers().max()));
  return seats;
}

absl::Status CheckReachable(const Seats& seats) {
  const auto is_local = [](const Seat* seat) { return IsLoopback(seat->hello.address()); };
  const auto local = std::find_if(seats.begin(), seats.end(), is_local);
  if (local == seats.end()) return absl::OkStatus();
  for (const Seat* other : seats) {
    if (is_local(other) || other->hello.host_id() == (*local)->hello.host_id()) continue;
    return BadInput("worker ", (*local)->hello.name(), " advertises ", (*local)->hello.address(),
                    ", which worker ", other->hello.name(), " cannot reach from another host. ",
                    "Start it with --advertise and its host's network address.");
  }
  return absl::OkStatus();
}

}  // namespace ddp
