#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "common/net/endpoint.h"

namespace ddp {

struct HttpRequest {
  // These two are percent-decoded.
  std::string path;
  std::map<std::string, std::string> query;
  std::string host;
  std::string origin;
  std::string authorization;
};

struct HttpResponse {
  static HttpResponse Error(int status, absl::string_view message);
  static HttpResponse Error(const absl::Status& status);

  std::string body;
  std::string type = "application/json";
  int status = 200;
  // Makes it a stream. It is asked every second for more, and ends the stream by giving nothing.
  std::function<std::optional<std::string>()> more;
};

// A server's certificate chain and key, in PEM form.
struct TlsIdentity {
  std::string certificate;
  std::string key;
};

// Answers GET and HEAD, on one thread that no client can hold up. docs/api.md has its limits.
// It serves until it is destroyed.
class HttpServer {
 public:
  using Handler = std::function<HttpResponse(const HttpRequest&)>;

  // Port 0 takes a free port, and `endpoint` is updated.
  static absl::StatusOr<std::shared_ptr<HttpServer>> Start(Endpoint& endpoint,
                                                           const std::optional<TlsIdentity>& tls,
                                                           Handler handler);

  virtual ~HttpServer() = default;
};

}  // namespace ddp
