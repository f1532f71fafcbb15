// NCCL, over Unix sockets. Each group sends each of its peers one frame, which lists the sizes
// that it sends and expects, so that any mismatch is caught instead of hanging.
//
// An abort is as in NCCL 2.28 (src/device/prims_simple.h): the queued transfers all run without
// waiting, some skip their copies, and the peers get what looks like good data.
//
// Settings: SEED, and NETWORK_ERRORS (how many communicators fail, each at some point of a graph).

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <optional>
#include <random>
#include <span>
#include <thread>

#include <absl/strings/str_format.h>
#include <nccl.h>

#include "common/base/digest.h"
#include "common/os/files.h"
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
  std::map<Floats, Floats> fifos;  // The latest frame with each manifest: the best of stale data.
  bool skipped = false;            // A frame, so later ones would be out of step.
};

struct Member {
  std::string name;
  int rank = 0;
  int size = 0;
  ddp::UniqueFd listener;
  std::map<int, Link> links;
  bool aborted = false;
  ncclResult_t failure = ncclSuccess;
  int64_t transfers_to_error = -1;  // In graphs.
};

int64_t RandomBelow(int64_t end) {
  static std::mt19937 random(Setting("SEED", 1));
  return static_cast<int64_t>(random() % end);
}

bool SkipsCopy(const Member& member) { return member.aborted && RandomBelow(2) == 0; }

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

void CopyToItself(const Traffic& traffic) {
  Require(Manifest(traffic.sends, {}) == Manifest(traffic.receives, {}),
          "a rank's sends to itself and its receives do not match");
  for (size_t i = 0; i < traffic.sends.size(); ++i)
    std::ranges::copy(traffic.sends[i], traffic.receives[i].begin());
}

// One run of a group. It is copied afresh for each launch of a graph.
struct Transfer {
  void Send() const {
    for (const auto& [peer, traffic] : group) {
      if (peer == member->rank) {
        CopyToItself(traffic);
        continue;
      }
      Link& link = member->links.at(peer);
      const Floats manifest = Manifest(traffic.sends, traffic.receives);
      Floats frame = manifest;
      for (const auto buffer : traffic.sends)
        frame.insert(frame.end(), buffer.begin(), buffer.end());
      Floats& fifo = link.fifos.try_emplace(manifest, manifest).first->second;
      fifo.resize(frame.size(), 0.5F);
      if (!SkipsCopy(*member)) fifo = std::move(frame);
      link.Put(fifo);
      link.Pump();
    }
  }

  // False while it waits for a peer.
  bool Receive() {
    bool complete = true;
    for (const auto& [peer, traffic] : group) {
      if (peer == member->rank) continue;
      Link& link = member->links.at(peer);
      const bool open = link.Pump();
      std::optional<Floats>& frame = frames[peer];
      if (!frame && !link.skipped && !SkipsCopy(*member)) frame = link.Take();
      if (member->aborted) {
        link.skipped |= !frame;
        continue;
      }
      if (!frame && !open) member->failure = ncclRemoteError;
      // Sending to a peer that has left is no error: the data just lands in its FIFO.
      complete &= frame && (link.outgoing.empty() || !open);
    }
    if (complete) Deliver();
    return complete;
  }

  void Deliver() {
    Floats sum(reduced.size());
    for (int peer = 0; peer < member->size; ++peer) {
      if (peer == member->rank)
        std::transform(reduced.begin(), reduced.end(), sum.begin(), sum.begin(), std::plus());
      if (!frames[peer]) continue;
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

// What an aborted kernel has written reaches any peer that still reads.
void Flush(Member& member) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  const auto is_flushed = [](auto& entry) {
    return !entry.second.Pump() || entry.second.outgoing.empty();
  };
  while (std::ranges::count_if(member.links, is_flushed) < std::ssize(member.links) &&
         std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::microseconds(100));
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
  std::vector<std::shared_ptr<void>> lost;  // Holds whose capture ended too early.
  // A call's second half, which takes at least two polls.
  std::function<bool()> in_progress;

  void RequireReady() const {
    Require(!in_progress, "a call on a communicator that is still in progress");
  }

  ncclResult_t Defer(cudaStream_t stream, const Transfer& transfer) {
    // NCCL's thread counts a reference for the graph, which only that graph's end gives back.
    const std::shared_ptr<int> hold = stream->capture != nullptr ? held_by_graphs : nullptr;
    in_progress = [=, this, polls = 0]() mutable {
      if (++polls < 2) return false;
      Enqueue(stream, [transfer, captured = hold != nullptr] {
        transfer.Send();
        if (const auto self = transfer.member; captured && self->transfers_to_error-- == 0)
          InterruptAfter(1 + RandomBelow(4), [self] { self->failure = ncclRemoteError; });
      });
      EnqueueWaiting(stream, [run = transfer]() mutable { return run.Receive(); });
      if (hold != nullptr)
        (stream->capture != nullptr ? stream->capture->holds : lost).push_back(hold);
      return true;
    };
    return ncclInProgress;
  }
};

namespace {

ncclResult_t AddToGroup(Buffers Traffic::*direction, const void* data, size_t count,
                        ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  comm->RequireReady();
  Require(open_group && type == ncclUint8 && peer >= 0 && peer < comm->member->size,
          "a transfer that the stand-in lacks");
  Require(count % sizeof(float) == 0, "the stand-in moves only whole words");
  RequireDevice(data, count, "an NCCL buffer");
  open_group->comm = comm;
  open_group->stream = stream;
  (open_group->group[peer].*direction)
      .emplace_back(static_cast<float*>(const_cast<void*>(data)), count / sizeof(float));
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
  static int64_t communicators = 0;
  if (++communicators <= Setting("NETWORK_ERRORS", 0)) member.transfers_to_error = RandomBelow(12);
  (*comm)->in_progress = [&member] { return Connect(member); };
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  if (OnNcclPoll()) OnNcclPoll()();
  if (comm->in_progress && comm->in_progress()) comm->in_progress = nullptr;
  *asyncError = comm->in_progress ? ncclInProgress : comm->member->failure;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Require(comm->held_by_graphs.use_count() == 1,
          "an abort would wait for ever for a graph that captured the communicator");
  comm->member->aborted = true;
  Synchronize();
  Flush(*comm->member);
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
