#pragma once

#include <memory>
#include <thread>

#include "common/endpoint.h"

namespace httplib {
class Server;
}

namespace ddp {

class Hub;

// The read-only status API. It serves until it is destroyed.
class HttpServer {
 public:
  // Port 0 takes a free port, and `endpoint` is updated.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Hub& hub, Endpoint& endpoint);

  explicit HttpServer(Hub& hub);
  ~HttpServer();

 private:
  std::unique_ptr<httplib::Server> server_;
  std::thread thread_;
};

}  // namespace ddp
