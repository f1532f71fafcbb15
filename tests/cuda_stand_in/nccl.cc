// NCCL, over Unix sockets. Each group sends each of its peers one frame, which lists the sizes
// that it sends and expects, so that any mismatch is caught instead of hanging.

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <optional>
#include <span>

#include <absl/strings/str_format.h>
#include <nccl.h>

#include "common/digest.h"
#include "common/files.h"
#include "tests/cuda_stand_in/machine.h"

using namespace stand_in;

namespace {

using Floats = std::vector<float>;
using Buffers = std::vector<std::span<float>>;

struct Link {
  // Moves what it can. False once the peer is gone.
  bool Pump() {
    const ssize_t sent =
        send(socket.get(), outgoing.data(), outgoing.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent > 0) outgoing.erase(0, sent);
    char block[1 << 16];
    ssize_t got = 0;
    while ((got = recv(socket.get(), block, sizeof block, MSG_DONTWAIT)) > 0)
      incoming.append(block, got);
    return got != 0 && errno == EAGAIN;
  }

  void Put(Floats frame) {
    const uint64_t size = frame.size() * sizeof(float);
    outgoing.append(reinterpret_cast<const char*>(&size), sizeof size)
        .append(reinterpret_cast<char*>(frame.data()), size);
  }

  std::optional<Floats> Take() {
    uint64_t size = 0;
    if (incoming.copy(reinterpret_cast<char*>(&size), sizeof size) < sizeof size ||
        incoming.size() < sizeof size + size)
      return {};
    Floats frame(size / sizeof(float));
    incoming.copy(reinterpret_cast<char*>(frame.data()), size, sizeof size);
    incoming.erase(0, sizeof size + size);
    return frame;
  }

  ddp::UniqueFd socket;
  std::string outgoing, incoming;
};

struct Member {
  std::string name;
  int rank = 0;
  int size = 0;
  ddp::UniqueFd listener;
  std::map<int, Link> links;
  bool aborted = false;
  ncclResult_t failure = ncclSuccess;
};

struct Traffic {
  Buffers sends, receives;
};
using Group = std::map<int, Traffic>;

Floats Manifest(const Buffers& sends, const Buffers& receives) {
  Floats sizes;
  for (const Buffers* buffers : {&sends, &receives}) {
    sizes.push_back(static_cast<float>(buffers->size()));
    for (const auto buffer : *buffers) sizes.push_back(static_cast<float>(buffer.size()));
  }
  return sizes;
}

// One run of a group. It is copied afresh for each launch of a graph.
struct Transfer {
  bool operator()() {
    if (member->aborted) {
      for (const auto& [peer, traffic] : group) {
        for (const auto buffer : traffic.receives) std::fill(buffer.begin(), buffer.end(), NAN);
      }
      return true;
    }
    if (!std::exchange(started, true)) Send();
    bool complete = true;
    for (const auto& [peer, traffic] : group) {
      Link& link = member->links.at(peer);
      const bool open = link.Pump();
      if (!frames[peer]) frames[peer] = link.Take();
      const bool settled = frames[peer] && link.outgoing.empty();
      if (!settled && !open) member->failure = ncclRemoteError;
      complete &= settled;
    }
    if (complete) Deliver();
    return complete;
  }

  void Send() {
    for (const auto& [peer, traffic] : group) {
      Floats frame = Manifest(traffic.sends, traffic.receives);
      for (const auto buffer : traffic.sends)
        frame.insert(frame.end(), buffer.begin(), buffer.end());
      member->links.at(peer).Put(frame);
    }
  }

  void Deliver() {
    Floats sum(reduced.size());
    for (int peer = 0; peer < member->size; ++peer) {
      if (peer == member->rank)
        std::transform(reduced.begin(), reduced.end(), sum.begin(), sum.begin(), std::plus());
      if (!group.contains(peer)) continue;
      const Floats expected = Manifest(group[peer].receives, group[peer].sends);
      const Floats& frame = *frames[peer];
      Require(frame.size() >= expected.size() &&
                  std::equal(expected.begin(), expected.end(), frame.begin()),
              "sends and receives do not match within a group");
      auto next = frame.begin() + std::ssize(expected);
      std::transform(sum.begin(), sum.end(), next, sum.begin(), std::plus());
      if (!reduced.empty()) continue;
      for (const auto buffer : group[peer].receives) {
        std::copy_n(next, buffer.size(), buffer.begin());
        next += std::ssize(buffer);
      }
    }
    std::copy(sum.begin(), sum.end(), reduced.begin());
  }

  std::shared_ptr<Member> member;
  Group group;
  std::span<float> reduced;  // Of an all-reduce.
  bool started = false;
  std::map<int, std::optional<Floats>> frames;
};

sockaddr_un AddressOf(const Member& member, int rank) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  absl::SNPrintF(address.sun_path + 1, sizeof address.sun_path - 1, "%s-%d", member.name, rank);
  return address;
}

// Dials the lower ranks and accepts the higher ones. Returns whether all are linked.
bool Connect(Member& member) {
  for (int peer = 0; peer < member.rank; ++peer) {
    if (member.links.contains(peer)) continue;
    ddp::UniqueFd dialled(socket(AF_UNIX, SOCK_STREAM, 0));
    const sockaddr_un address = AddressOf(member, peer);
    const int hello[] = {member.rank, CurrentDevice()};
    if (connect(dialled.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 &&
        send(dialled.get(), hello, sizeof hello, MSG_NOSIGNAL) > 0) {
      member.links[peer].socket = std::move(dialled);
    }
  }
  ddp::UniqueFd accepted(accept(member.listener.get(), nullptr, nullptr));
  if (int hello[2];
      accepted.valid() && recv(accepted.get(), hello, sizeof hello, MSG_WAITALL) > 0) {
    Require(hello[1] != CurrentDevice(), "two ranks are on one GPU");
    member.links[hello[0]].socket = std::move(accepted);
  }
  return std::ssize(member.links) == member.size - 1;
}

struct OpenGroup {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  Group group;
};
std::optional<OpenGroup> open_group;

}  // namespace

struct ncclComm {
  std::shared_ptr<Member> member = std::make_shared<Member>();
  std::shared_ptr<int> held_by_graphs = std::make_shared<int>();
  // A call's second half, which takes at least two polls.
  std::function<bool()> in_progress;

  void RequireReady() const {
    Require(!in_progress, "a call on a communicator that is still in progress");
  }

  ncclResult_t Defer(cudaStream_t stream, const Transfer& transfer) {
    in_progress = [=, this, polls = 0]() mutable {
      if (++polls < 2) return false;
      EnqueueWaiting(stream, transfer);
      if (stream->capture != nullptr) stream->capture->holds.push_back(held_by_graphs);
      return true;
    };
    return ncclInProgress;
  }
};

namespace {

ncclResult_t AddToGroup(Buffers Traffic::*direction, const void* data, size_t count,
                        ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  comm->RequireReady();
  Require(open_group && type == ncclFloat && comm->member->links.contains(peer),
          "a transfer that the stand-in lacks");
  RequireDevice(data, count * sizeof(float), "an NCCL buffer");
  open_group->comm = comm;
  open_group->stream = stream;
  (open_group->group[peer].*direction)
      .emplace_back(static_cast<float*>(const_cast<void*>(data)), count);
  return ncclSuccess;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "remote process exited"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetVersion(int* version) {
  *version = 0;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  absl::SNPrintF(uniqueId->internal, sizeof uniqueId->internal, "ddp-stand-in-%x",
                 ddp::RandomBits());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  Require(config->blocking == 0, "a blocking communicator would hang on a dead peer");
  *comm = new ncclComm();
  Member& member =
      *(*comm)->member = {commId.internal, rank, nranks,
                          ddp::UniqueFd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0))};
  const sockaddr_un address = AddressOf(member, rank);
  Require(bind(member.listener.get(), reinterpret_cast<const sockaddr*>(&address),
               sizeof address) == 0 &&
              listen(member.listener.get(), nranks) == 0,
          "a unique id is used twice");
  (*comm)->in_progress = [&member] { return Connect(member); };
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  if (comm->in_progress && comm->in_progress()) comm->in_progress = nullptr;
  *asyncError = comm->in_progress ? ncclInProgress : comm->member->failure;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Require(comm->held_by_graphs.use_count() == 1,
          "an abort would wait for ever for a graph that captured the communicator");
  *comm->member = {.aborted = true};
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  open_group.emplace();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const OpenGroup closed = *std::exchange(open_group, std::nullopt);
  return closed.comm == nullptr
             ? ncclSuccess
             : closed.comm->Defer(closed.stream, {closed.comm->member, closed.group});
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return AddToGroup(&Traffic::sends, sendbuff, count, datatype, peer, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return AddToGroup(&Traffic::receives, recvbuff, count, datatype, peer, comm, stream);
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  comm->RequireReady();
  Require(sendbuff == recvbuff && datatype == ncclFloat && op == ncclSum,
          "an all-reduce that the stand-in lacks");
  RequireDevice(recvbuff, count * sizeof(float), "an NCCL buffer");
  const std::span<float> data(static_cast<float*>(recvbuff), count);
  Group group;
  for (const auto& [peer, link] : comm->member->links) group[peer] = {{data}, {data}};
  return comm->Defer(stream, {comm->member, group, data});
}
