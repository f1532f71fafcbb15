#pragma once

#include <string>

#include "common/base/status.h"

namespace ddp {

inline constexpr int kDefaultRpcPort = 7470;
inline constexpr int kDefaultHttpPort = 7471;

// Between a coordinator and its workers. It rises when either must understand something new.
inline constexpr int kWorkerProtocol = 4;
// A coordinator still takes these, so that running jobs go on while it is upgraded first.
inline constexpr int kOldestWorkerProtocol = 1;
// Older workers cannot fetch a script's folder.
inline constexpr int kProtocolWithFolderArtifacts = 2;
// Older workers would ignore `exact`, `world_size` and `shard`.
inline constexpr int kProtocolWithWorldSize = 3;
// Older workers neither hand in checkpoints nor say where their trainers are, and know nothing of
// s3:// or `requirements`.
inline constexpr int kProtocolWithStacks = 4;

struct Endpoint {
  std::string host;
  int port = 0;

  std::string socket_path;  // A Unix socket's, in place of both.

  std::string ToString() const;
};

inline std::string DefaultCoordinator() {
  return Endpoint{"127.0.0.1", kDefaultRpcPort}.ToString();
}

// Reads "host", "host:port", "[::1]:port" ":port" or "unix:/path". The host defaults to 127.0.0.1.
absl::StatusOr<Endpoint> ParseEndpoint(absl::string_view text, int default_port);

// Binds and releases the endpoint, to learn why a server could not.
absl::Status CheckCanListen(const Endpoint& endpoint);

// The IP address of this host from which packets to `peer` leave. Nothing is sent.
absl::StatusOr<std::string> SourceAddressFor(const Endpoint& peer);

bool IsIpAddress(const std::string& text);

bool IsLoopback(absl::string_view address);

}  // namespace ddp
