#include "common/net/message_socket.h"

#include <sys/socket.h>

#include <cerrno>

#include <google/protobuf/message_lite.h>

namespace ddp {
namespace {

constexpr uint32_t kLargestMessage = 4 << 20;

}  // namespace

bool MessageSocket::Send(const google::protobuf::MessageLite& message) {
  const auto size = static_cast<uint32_t>(message.ByteSizeLong());
  std::string frame(reinterpret_cast<const char*>(&size), sizeof size);
  message.AppendToString(&frame);
  const std::lock_guard lock(sending_);
  for (absl::string_view rest = frame; !rest.empty();) {
    const ssize_t count = send(fd(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) rest.remove_prefix(count);
  }
  return true;
}

bool MessageSocket::Receive(google::protobuf::MessageLite& message) {
  uint32_t size = 0;
  if (!ReceiveExactly(&size, sizeof size) || size > kLargestMessage) return false;
  std::string bytes(size, '\0');
  return ReceiveExactly(bytes.data(), size) && message.ParseFromString(bytes);
}

bool MessageSocket::ReceiveExactly(void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = recv(fd(), static_cast<char*>(data) + done, size - done, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) done += count;
  }
  return true;
}

}  // namespace ddp
