#pragma once

#include <functional>
#include <memory>
#include <thread>

#include "common/os/files.h"

namespace ddp {

// The server of PyTorch's TCPStore, in which a script's ranks find each other. Under torchrun the
// agent is that server, so no rank has to outlive the others. Importing PyTorch for it would take
// seconds.
class StoreServer {
 public:
  using Warn = std::function<void(const std::string&)>;

  // On loopback if `address` is, and otherwise on every interface. Port 0 takes a free one.
  static absl::StatusOr<std::unique_ptr<StoreServer>> Start(const std::string& address, int port,
                                                            Warn warn);

  int port() const { return port_; }

 private:
  int port_ = 0;
  std::jthread thread_;
};

}  // namespace ddp
