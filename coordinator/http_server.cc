#include "coordinator/http_server.h"

#include <httplib.h>

#include "common/json.h"
#include "coordinator/hub.h"

namespace ddp {
namespace {

constexpr char kJson[] = "application/json";

}  // namespace

HttpServer::HttpServer(Hub& hub) : server_(std::make_unique<httplib::Server>()) {
  // The library's default adds SO_REUSEPORT, with which two servers share a port unawares.
  server_->set_socket_options([](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  server_->set_payload_max_length(0);
  server_->set_default_headers(
      {{"X-Content-Type-Options", "nosniff"}, {"Cache-Control", "no-store"}});
  server_->Get("/v1/status", [&hub](const httplib::Request&, httplib::Response& response) {
    response.set_content(ToJson(hub.Status(), JsonStyle::kIndented) + "\n", kJson);
  });
  server_->set_error_handler([](const httplib::Request&, httplib::Response& response) {
    response.set_content(ErrorJson("This server answers GET /v1/status.") + "\n", kJson);
  });
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(Hub& hub, Endpoint& endpoint) {
  auto http = std::make_unique<HttpServer>(hub);
  httplib::Server& server = *http->server_;
  const bool bound = endpoint.port == 0
                         ? (endpoint.port = server.bind_to_any_port(endpoint.host)) > 0
                         : server.bind_to_port(endpoint.host, endpoint.port);
  if (!bound) return BadInput("--http: cannot listen on ", endpoint.ToString(), ".");
  http->thread_ = std::thread([&server] { server.listen_after_bind(); });
  while (!server.is_running()) std::this_thread::yield();  // Until then, stop() does nothing.
  return http;
}

HttpServer::~HttpServer() {
  server_->stop();
  if (thread_.joinable()) thread_.join();
}

}  // namespace ddp
