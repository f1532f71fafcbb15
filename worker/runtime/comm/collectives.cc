#include "worker/runtime/comm/collectives.h"

#include <algorithm>
#include <cstring>

namespace ddp::runtime {
namespace {

// A message behind its length. Most fit the head, which spares them a second exchange.
class FramedMessage {
 public:
  explicit FramedMessage(const std::string& content = "")
      : frame_(FrameSize(content.size()), '\0') {
    const uint64_t length = content.size();
    std::memcpy(frame_.data(), &length, sizeof length);
    content.copy(&frame_[sizeof length], length);
  }

  std::span<std::byte> Part(bool head) {
    frame_.resize(FrameSize(length()));
    const std::span<std::byte> all = std::as_writable_bytes(std::span(frame_));
    return head ? all.first(kHeadBytes) : all.subspan(kHeadBytes);
  }
  std::string content() const { return frame_.substr(sizeof(uint64_t), length()); }

 private:
  static constexpr size_t kHeadBytes = 512;

  static size_t FrameSize(size_t length) { return std::max(sizeof(uint64_t) + length, kHeadBytes); }
  uint64_t length() const {
    uint64_t length = 0;
    std::memcpy(&length, frame_.data(), sizeof length);
    return length;
  }

  std::string frame_;
};

// Each sender's message goes to each receiver. Returns them to a receiver, in the senders' order.
absl::StatusOr<std::vector<std::string>> Deliver(ProcessGroup& group, std::span<const int> senders,
                                                 std::span<const int> receivers,
                                                 const std::string& own) {
  const int rank = group.rank();
  const bool is_sender = std::ranges::count(senders, rank) > 0;
  FramedMessage outgoing(is_sender ? own : "");
  std::vector<FramedMessage> incoming(std::ranges::count(receivers, rank) > 0 ? senders.size() : 0);
  for (const bool head : {true, false}) {
    std::vector<PeerBuffer> sends;
    std::vector<PeerBuffer> receives;
    for (const int peer : receivers) {
      if (is_sender && peer != rank && !outgoing.Part(head).empty())
        sends.push_back({peer, outgoing.Part(head)});
    }
    for (size_t i = 0; i < incoming.size(); ++i) {
      if (senders[i] != rank && !incoming[i].Part(head).empty())
        receives.push_back({senders[i], incoming[i].Part(head)});
    }
    if (!sends.empty() || !receives.empty()) DDP_RETURN_IF_ERROR(group.Exchange(sends, receives));
  }
  std::vector<std::string> messages(incoming.size());
  for (size_t i = 0; i < incoming.size(); ++i)
    messages[i] = senders[i] == rank ? own : incoming[i].content();
  return messages;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> AllGather(ProcessGroup& group, std::span<const int> ranks,
                                                   const std::string& own) {
  return Deliver(group, ranks, ranks, own);
}

absl::StatusOr<std::vector<std::string>> Gather(ProcessGroup& group, std::span<const int> ranks,
                                                const std::string& own) {
  return Deliver(group, ranks, ranks.first(1), own);
}

absl::StatusOr<std::string> Broadcast(ProcessGroup& group, std::span<const int> ranks,
                                      const std::string& own) {
  DDP_ASSIGN_OR_RETURN(std::vector<std::string> one, Deliver(group, ranks.first(1), ranks, own));
  return std::move(one[0]);
}

absl::Status Barrier(ProcessGroup& group) {
  return AllGather(group, group.AllRanks(), "").status();
}

}  // namespace ddp::runtime
