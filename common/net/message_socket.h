#pragma once

#include <mutex>

#include "common/os/files.h"

namespace google::protobuf {
class MessageLite;
}

namespace ddp {

// The descriptor on which a trainer finds its daemon.
inline constexpr int kTrainerControlFd = 3;

// Length-prefixed protobuf messages on a stream socket between two processes of one host.
// Any thread may send; one thread receives.
class MessageSocket {
 public:
  explicit MessageSocket(UniqueFd socket) : socket_(std::move(socket)) {}

  // Both return false once the other side is gone.
  bool Send(const google::protobuf::MessageLite& message);
  bool Receive(google::protobuf::MessageLite& message);

  int fd() const { return socket_.get(); }

 private:
  bool ReceiveExactly(void* data, size_t size);

  UniqueFd socket_;
  std::mutex sending_;
};

}  // namespace ddp
