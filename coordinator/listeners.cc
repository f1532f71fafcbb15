#include "coordinator/listeners.h"

#include <spdlog/spdlog.h>

#include "common/auth/secrets.h"
#include "common/auth/token_file.h"

namespace ddp::coordinator {
namespace {

absl::StatusOr<Endpoint> FreeEndpoint(const CoordinatorOptions& options, const std::string& flag,
                                      const std::string& text, int default_port) {
  DDP_ASSIGN_OR_RETURN(Endpoint endpoint, Within(flag, ParseEndpoint(text, default_port)));
  if (!endpoint.socket_path.empty()) return endpoint;
  if (!IsLoopback(endpoint.host) && options.tokens.empty()) {
    if (!options.insecure) {
      return BadInput(
          flag, " ", text,
          " would let anyone on the network use the cluster. Run `ddpctl init`, and give ",
          "--tls-cert, --tls-key and --tokens; or give --insecure.");
    }
    spdlog::warn("{} {} is open to the network, without authentication", flag, text);
  }
  if (const absl::Status free = CheckCanListen(endpoint); !free.ok())
    return BadInput(free.message(), ". Choose another address with ", flag,
                    ", or stop what holds this one.");
  return endpoint;
}

}  // namespace

absl::StatusOr<Listeners> Listeners::From(const CoordinatorOptions& options) {
  Listeners listeners;
  if (options.tls_certificate.empty() != options.tls_key.empty())
    return BadInput("--tls-cert and --tls-key go together. Give both.");
  if (!options.tls_key.empty()) {
    TlsIdentity& tls = listeners.tls.emplace();
    DDP_ASSIGN_OR_RETURN(tls.certificate,
                         Within("--tls-cert", ReadCertificates(options.tls_certificate)));
    DDP_ASSIGN_OR_RETURN(tls.key, Within("--tls-key", ReadKeyOf(tls.certificate, options.tls_key)));
  }
  if (!options.tokens.empty()) {
    if (!listeners.tls)
      return BadInput(
          "--tokens needs --tls-cert and --tls-key, or the tokens would travel in the clear.");
    DDP_ASSIGN_OR_RETURN(listeners.tokens, Within("--tokens", ReadTokenFile(options.tokens)));
  }
  DDP_ASSIGN_OR_RETURN(listeners.rpc,
                       FreeEndpoint(options, "--listen", options.listen, kDefaultRpcPort));
  if (options.http == "off") return listeners;
  DDP_ASSIGN_OR_RETURN(listeners.web,
                       FreeEndpoint(options, "--http", options.http, kDefaultHttpPort));
  if (!listeners.web->socket_path.empty()) return BadInput("--http takes HOST:PORT or off.");
  return listeners;
}

}  // namespace ddp::coordinator
