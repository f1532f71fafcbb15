#include "common/os/unix_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

namespace ddp {
namespace {

UniqueFd Open(const std::string& name, int (*attach)(int, const sockaddr*, socklen_t)) {
  UniqueFd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_un address = {.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof address.sun_path - 2);
  if (attach(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) return {};
  return fd;
}

UniqueFd IfOwnUser(UniqueFd link) {
  ucred peer = {};
  socklen_t size = sizeof peer;
  if (getsockopt(link.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid())
    return {};
  return link;
}

}  // namespace

UniqueFd ListenOnName(const std::string& name) {
  UniqueFd listener = Open(name, bind);
  if (listen(listener.get(), SOMAXCONN) != 0) return {};
  return listener;
}

UniqueFd ConnectToName(const std::string& name) { return IfOwnUser(Open(name, connect)); }

UniqueFd AcceptOwnUser(const UniqueFd& listener) {
  return IfOwnUser(UniqueFd(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)));
}

}  // namespace ddp
