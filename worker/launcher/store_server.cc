#include "worker/launcher/store_server.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <absl/strings/match.h>

#include "common/net/endpoint.h"
#include "worker/launcher/store.h"

namespace ddp {
namespace {

absl::StatusOr<UniqueFd> ListenForRanks(const std::string& address, int port) {
  const addrinfo hints = {.ai_flags = AI_PASSIVE,
                          .ai_family = absl::StrContains(address, ':') ? AF_INET6 : AF_INET,
                          .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(IsLoopback(address) ? address.c_str() : nullptr, absl::StrCat(port).c_str(),
                  &hints, &found) != 0)
    return BadInput("cannot listen on ", address);
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  UniqueFd listener(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int on = 1;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(listener.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  if (bind(listener.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0)
    return SystemError(absl::StrCat("cannot open port ", port, " for the ranks' store"));
  return listener;
}

// Returns whether the connection goes on.
bool Transfer(int fd, Store::Client& client) {
  char block[1 << 16];
  const ssize_t received = recv(fd, block, sizeof block, 0);
  if (received == 0 || (received < 0 && errno != EAGAIN)) return false;
  client.input.append(block, std::max<ssize_t>(received, 0));
  const ssize_t sent = send(fd, client.output.data(), client.output.size(), MSG_NOSIGNAL);
  client.output.erase(0, std::max<ssize_t>(sent, 0));
  return true;
}

void ServeStore(const std::stop_token& stop, const UniqueFd& listener,
                const StoreServer::Warn& warn) {
  const UniqueFd alarm(eventfd(0, EFD_CLOEXEC));
  const std::stop_callback wake(stop, [&] { eventfd_write(alarm.get(), 1); });
  Store store;
  std::map<int, UniqueFd> sockets;
  while (!stop.stop_requested()) {
    std::vector<pollfd> watched = {{alarm.get(), POLLIN}, {listener.get(), POLLIN}};
    for (const auto& [fd, client] : store.clients)
      watched.push_back({fd, static_cast<int16_t>(POLLIN | (client.output.empty() ? 0 : POLLOUT))});
    poll(watched.data(), watched.size(), -1);
    for (const pollfd& each : std::span(watched).subspan(2)) {
      if (each.revents == 0) continue;
      Store::Client& client = store.clients[each.fd];
      const absl::Status status =
          Transfer(each.fd, client) ? store.Answer(client) : absl::CancelledError();
      if (status.ok()) continue;
      if (absl::IsUnimplemented(status)) warn(std::string(status.message()));
      store.clients.erase(each.fd);
      sockets.erase(each.fd);
    }
    UniqueFd caller(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (const int fd = caller.get(); caller.valid()) {
      store.clients[fd] = {};
      sockets[fd] = std::move(caller);
    }
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<StoreServer>> StoreServer::Start(const std::string& address,
                                                                int port, Warn warn) {
  DDP_ASSIGN_OR_RETURN(UniqueFd listener, ListenForRanks(address, port));
  sockaddr_in6 bound = {};  // Both families have the port in one place.
  socklen_t size = sizeof bound;
  getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &size);
  auto server = std::make_unique<StoreServer>();
  server->port_ = ntohs(bound.sin6_port);
  server->thread_ = std::jthread(ServeStore, std::move(listener), std::move(warn));
  return server;
}

}  // namespace ddp
