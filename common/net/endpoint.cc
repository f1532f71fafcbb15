#include "common/net/endpoint.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>

#include <memory>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include "common/base/text.h"
#include "common/os/files.h"

namespace ddp {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<AddressList> Resolve(const Endpoint& endpoint, int socket_type) {
  const addrinfo hints = {.ai_socktype = socket_type};
  addrinfo* found = nullptr;
  const int error =
      getaddrinfo(endpoint.host.c_str(), absl::StrCat(endpoint.port).c_str(), &hints, &found);
  if (error != 0) {
    return BadInput("cannot resolve ", Quoted(endpoint.host), ": ", gai_strerror(error));
  }
  return AddressList(found, freeaddrinfo);
}

}  // namespace

std::string Endpoint::ToString() const {
  if (!socket_path.empty()) return "unix:" + socket_path;
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

absl::StatusOr<Endpoint> ParseEndpoint(absl::string_view text, int default_port) {
  if (absl::StartsWith(text, "unix:/")) return Endpoint{.socket_path = std::string(text.substr(5))};
  Endpoint endpoint{.port = default_port};
  absl::string_view host = text;
  bool valid = !text.empty();
  const size_t colon = text.rfind(':');
  if (colon != absl::string_view::npos && text.back() != ']' && !IsIpAddress(std::string(text))) {
    host = text.substr(0, colon);
    valid = absl::SimpleAtoi(text.substr(colon + 1), &endpoint.port);
  }
  endpoint.host = std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  if (endpoint.host.empty()) endpoint.host = "127.0.0.1";
  const bool is_name = endpoint.host.find_first_of(":/ ") == std::string::npos;
  if (!valid || endpoint.port < 0 || endpoint.port > 65535 ||
      !(is_name || IsIpAddress(endpoint.host))) {
    return BadInput(Quoted(text),
                    " is not an address. Write it as HOST:PORT, such as 127.0.0.1:", default_port,
                    ".");
  }
  return endpoint;
}

absl::Status CheckCanListen(const Endpoint& endpoint) {
  DDP_ASSIGN_OR_RETURN(const AddressList address, Resolve(endpoint, SOCK_STREAM));
  const UniqueFd probe(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  if (setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(probe.get(), address->ai_addr, address->ai_addrlen) != 0) {
    return SystemError("cannot listen on " + endpoint.ToString());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> SourceAddressFor(const Endpoint& peer) {
  DDP_ASSIGN_OR_RETURN(const AddressList address, Resolve(peer, SOCK_DGRAM));
  const UniqueFd probe(socket(address->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage = {};
  auto* source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof storage;
  char text[NI_MAXHOST];
  if (connect(probe.get(), address->ai_addr, address->ai_addrlen) != 0 ||
      getsockname(probe.get(), source, &length) != 0 ||
      getnameinfo(source, length, text, sizeof text, nullptr, 0, NI_NUMERICHOST) != 0) {
    return SystemError("no route to " + peer.ToString());
  }
  return std::string(absl::StripPrefix(text, "::ffff:"));
}

bool IsIpAddress(const std::string& text) {
  in6_addr parsed = {};
  return inet_pton(AF_INET, text.c_str(), &parsed) == 1 ||
         inet_pton(AF_INET6, text.c_str(), &parsed) == 1;
}

bool IsLoopback(absl::string_view address) {
  return address == "::1" || address == "localhost" ||
         (absl::StartsWith(address, "127.") && IsIpAddress(std::string(address)));
}

}  // namespace ddp
