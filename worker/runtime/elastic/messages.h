#pragma once

#include "ddp/v1/rank.pb.h"
#include "worker/runtime/comm/collectives.h"

// The collectives for the messages of rank.proto, which are all that ranks say to each other.

namespace ddp::runtime {

template <typename Message>
absl::StatusOr<Message> ParseFromRank(const std::string& bytes, int rank) {
  Message message;
  if (message.ParseFromString(bytes)) return message;
  return BadInput("rank ", rank,
                  " sent a message that this version cannot read. Install the same version of "
                  "ddpctl and of its Python package on every host.");
}

template <typename Message>
absl::StatusOr<std::vector<Message>> AllGatherMessages(ProcessGroup& group,
                                                       std::span<const int> ranks, Message own) {
  DDP_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                       AllGather(group, ranks, own.SerializeAsString()));
  std::vector<Message> messages(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    DDP_ASSIGN_OR_RETURN(messages[i], ParseFromRank<Message>(all[i], ranks[i]));
  }
  return messages;
}

template <typename Message>
absl::StatusOr<Message> BroadcastMessage(ProcessGroup& group, std::span<const int> ranks,
                                         const Message& own) {
  DDP_ASSIGN_OR_RETURN(const std::string bytes, Broadcast(group, ranks, own.SerializeAsString()));
  return ParseFromRank<Message>(bytes, ranks[0]);
}

using NamedTexts = google::protobuf::RepeatedPtrField<v1::NamedText>;

inline void AddText(NamedTexts& texts, std::string name, std::string text) {
  v1::NamedText& added = *texts.Add();
  added.set_name(std::move(name));
  added.set_text(std::move(text));
}

}  // namespace ddp::runtime
