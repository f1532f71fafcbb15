#include "common/service/http_server.h"

#include <thread>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_split.h>
#include <boost/beast/core.hpp>
#include <boost/beast/http.hpp>
#include <boost/beast/ssl.hpp>

#include "common/base/stopwatch.h"
#include "common/job/json.h"

namespace ddp {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using Tcp = asio::ip::tcp;
using Error = beast::error_code;

constexpr auto kTimeToAsk = std::chrono::seconds(5);
constexpr auto kTimeToRead = std::chrono::seconds(30);
constexpr auto kStreamInterval = std::chrono::seconds(1);
constexpr int kLargestHeader = 16'384;
constexpr int kMaxConnections = 1024;
constexpr int kMaxConnectionsEach = 128;
constexpr double kRequestsASecond = 200;

// Nothing runs or loads in a page of ours that this server did not send.
constexpr char kFixedHeaders[] =
    "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\nReferrer-Policy: no-referrer\r\n"
    "Cross-Origin-Resource-Policy: same-origin\r\n"
    "Content-Security-Policy: default-src 'self'; frame-ancestors 'none'; form-action 'none'; "
    "base-uri 'none'\r\n";

std::string Decoded(absl::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '%' && i + 2 < text.size() && absl::ascii_isxdigit(text[i + 1]) &&
        absl::ascii_isxdigit(text[i + 2])) {
      plain += absl::HexStringToBytes(text.substr(i + 1, 2));
      i += 2;
    } else {
      plain += text[i] == '+' ? ' ' : text[i];
    }
  }
  return plain;
}

HttpRequest RequestOf(const http::request_header<>& header) {
  using Pair = std::pair<std::string, std::string>;
  const Pair target = absl::StrSplit(std::string(header.target()), absl::MaxSplits('?', 1));
  HttpRequest request = {Decoded(target.first),
                         {},
                         std::string(header[http::field::host]),
                         std::string(header[http::field::origin]),
                         std::string(header[http::field::authorization])};
  for (const absl::string_view part : absl::StrSplit(target.second, '&', absl::SkipEmpty())) {
    const Pair parameter = absl::StrSplit(part, absl::MaxSplits('=', 1));
    request.query[Decoded(parameter.first)] = Decoded(parameter.second);
  }
  return request;
}

// What one IP address is using.
struct Usage {
  // It may ask for two seconds' worth at once.
  bool MayAsk() {
    debt = std::max(debt - std::exchange(since_asked, {}).Seconds() * kRequestsASecond, 0.0);
    return debt < 2 * kRequestsASecond && ++debt > 0;
  }

  int connections = 0;
  double debt = 0;
  Stopwatch since_asked;
};

struct Site {
  HttpServer::Handler handler;
  asio::ssl::context tls{asio::ssl::context::tls_server};
  bool secure = false;
  int connections = 0;
  std::map<asio::ip::address, Usage> usage;
};

// It lives as long as one of its operations is pending.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Tcp::socket socket, Site& site, Usage& usage)
      : site_(site),
        usage_(usage),
        stream_(std::move(socket), site.tls),
        timer_(stream_.get_executor()) {
    ++site_.connections, ++usage_.connections;
  }
  ~Connection() { --site_.connections, --usage_.connections; }

  void Begin() {
    if (!site_.secure) return Read();
    stream_.next_layer().expires_after(kTimeToAsk);
    stream_.async_handshake(asio::ssl::stream_base::server,
                            [self = shared_from_this()](Error error) {
                              if (!error) self->Read();
                            });
  }

 private:
  using Done = std::function<void(Error, size_t)>;

  void Read() {
    parser_.emplace().header_limit(kLargestHeader);
    stream_.next_layer().expires_after(kTimeToAsk);
    const Done done = [self = shared_from_this()](Error error, size_t) { self->OnRequest(error); };
    site_.secure ? http::async_read_header(stream_, buffer_, *parser_, done)
                 : http::async_read_header(stream_.next_layer(), buffer_, *parser_, done);
  }

  HttpResponse Answer(Error error) {
    if (error == http::error::header_limit)
      return HttpResponse::Error(431, "the request's head is over 16 KB.");
    if (error && error != http::error::body_limit)
      return HttpResponse::Error(400, "this is not an HTTP request.");
    if (!usage_.MayAsk())
      return HttpResponse::Error(429, "the limit is 200 requests a second from one address.");
    if (parser_->get().method() != http::verb::get && parser_->get().method() != http::verb::head)
      return HttpResponse::Error(405, "this server only answers GET. Change things with ddpctl.");
    if (error || !parser_->is_done())
      return HttpResponse::Error(413, "a request may not have a body.");
    return site_.handler(RequestOf(parser_->get()));
  }

  void OnRequest(Error error) {
    const bool is_http = error.category() == make_error_code(http::error::bad_method).category();
    if (error && (!is_http || error == http::error::end_of_stream)) return;
    HttpResponse response = Answer(error);
    const bool head_only = !error && parser_->get().method() == http::verb::head;
    const bool streams = response.more != nullptr;
    again_ = !error && parser_->is_done() && parser_->keep_alive() && !streams;
    if (!head_only) more_ = std::move(response.more);
    const int status = response.status;
    Write(absl::StrCat(
        "HTTP/1.1 ", status, " ", std::string(obsolete_reason(http::int_to_status(status))),
        "\r\nContent-Type: ", response.type, "\r\n", kFixedHeaders,
        streams ? "" : absl::StrCat("Content-Length: ", response.body.size(), "\r\n"),
        status == 401   ? "WWW-Authenticate: Bearer\r\n"
        : status == 405 ? "Allow: GET, HEAD\r\n"
                        : "",
        again_ ? "" : "Connection: close\r\n", "\r\n", head_only ? "" : response.body));
  }

  void Write(std::string bytes) {
    outgoing_ = std::move(bytes);
    stream_.next_layer().expires_after(kTimeToRead);
    const Done done = [self = shared_from_this()](Error error, size_t) {
      if (!error) self->OnWritten();
    };
    site_.secure ? asio::async_write(stream_, asio::buffer(outgoing_), done)
                 : asio::async_write(stream_.next_layer(), asio::buffer(outgoing_), done);
  }

  void OnWritten() {
    outgoing_ = std::string();
    if (again_) return Read();
    if (!more_) return End();
    timer_.expires_after(kStreamInterval);
    timer_.async_wait([self = shared_from_this()](Error) {
      std::optional<std::string> more = self->more_();
      more ? self->Write(*std::move(more)) : self->End();
    });
  }

  // Closing with unread input would reset the connection, and the client might lose its answer.
  void End() {
    stream_.next_layer().expires_after(kStreamInterval);
    if (site_.secure) return stream_.async_shutdown([self = shared_from_this()](Error) {});
    Error ignored;
    stream_.next_layer().socket().shutdown(Tcp::socket::shutdown_send, ignored);
    Discard();
  }

  void Discard() {
    outgoing_.resize(kLargestHeader);
    const Done done = [self = shared_from_this()](Error error, size_t) {
      if (!error) self->Discard();
    };
    stream_.next_layer().async_read_some(asio::buffer(outgoing_), done);
  }

  Site& site_;
  Usage& usage_;
  beast::ssl_stream<beast::tcp_stream> stream_;
  asio::steady_timer timer_;
  beast::flat_buffer buffer_;
  std::optional<http::request_parser<http::empty_body>> parser_;
  std::string outgoing_;
  std::function<std::optional<std::string>()> more_;
  bool again_ = false;
};

class Server : public HttpServer {
 public:
  ~Server() override {
    io_.stop();
    if (thread_.joinable()) thread_.join();
  }

  // Throws.
  void Listen(Endpoint& endpoint, const std::optional<TlsIdentity>& tls, Handler handler) {
    site_.handler = std::move(handler);
    if ((site_.secure = tls.has_value())) {
      SSL_CTX_set_min_proto_version(site_.tls.native_handle(), TLS1_2_VERSION);
      site_.tls.use_certificate_chain(asio::buffer(tls->certificate));
      site_.tls.use_private_key(asio::buffer(tls->key), asio::ssl::context::pem);
    }
    acceptor_ = Tcp::acceptor(
        io_, *Tcp::resolver(io_).resolve(endpoint.host, absl::StrCat(endpoint.port)).begin());
    fcntl(acceptor_.native_handle(), F_SETFD, FD_CLOEXEC);
    endpoint.port = acceptor_.local_endpoint().port();
    Accept();
    thread_ = std::thread([this] { io_.run(); });
  }

 private:
  void Accept() {
    acceptor_.async_accept(peer_, [this](Error error, Tcp::socket socket) {
      if (!error) return Admit(std::move(socket)), Accept();
      pause_.expires_after(std::chrono::milliseconds(50));  // It may be out of descriptors.
      pause_.async_wait([this](Error) { Accept(); });
    });
  }

  void Admit(Tcp::socket socket) {
    if (site_.usage.size() > size_t{2} * kMaxConnections)
      std::erase_if(site_.usage, [](const auto& entry) { return entry.second.connections == 0; });
    Usage& usage = site_.usage[peer_.address()];
    if (site_.connections >= kMaxConnections || usage.connections >= kMaxConnectionsEach ||
        (site_.secure && !usage.MayAsk()))
      return;
    fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
    Error ignored;
    socket.set_option(Tcp::no_delay(true), ignored);
    std::make_shared<Connection>(std::move(socket), site_, usage)->Begin();
  }

  Site site_;  // It outlives the connections, which io_ holds.
  asio::io_context io_{1};
  Tcp::acceptor acceptor_{io_};
  Tcp::endpoint peer_;
  asio::steady_timer pause_{io_};
  std::thread thread_;
};

}  // namespace

HttpResponse HttpResponse::Error(int status, absl::string_view message) {
  return {.body = ErrorJson(message) + "\n", .status = status};
}

HttpResponse HttpResponse::Error(const absl::Status& status) {
  return Error(absl::IsInvalidArgument(status)    ? 400
               : absl::IsUnauthenticated(status)  ? 401
               : absl::IsPermissionDenied(status) ? 403
               : absl::IsNotFound(status)         ? 404
               : absl::IsUnavailable(status)      ? 503
                                                  : 500,
               status.message());
}

absl::StatusOr<std::shared_ptr<HttpServer>> HttpServer::Start(Endpoint& endpoint,
                                                              const std::optional<TlsIdentity>& tls,
                                                              Handler handler) {
  auto server = std::make_shared<Server>();
  try {
    server->Listen(endpoint, tls, std::move(handler));
  } catch (const boost::system::system_error& error) {
    return BadInput("cannot listen on ", endpoint.ToString(), ": ", error.what());
  }
  return server;
}

}  // namespace ddp
