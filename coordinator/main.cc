#include <CLI/CLI.hpp>

#include "common/net/endpoint.h"
#include "common/service/daemon_main.h"
#include "coordinator/server.h"

int main(int argc, char** argv) {
  ddp::coordinator::CoordinatorOptions options = {
      .listen = ddp::DefaultCoordinator(),
      .http = ddp::Endpoint{"127.0.0.1", ddp::kDefaultHttpPort}.ToString()};
  CLI::App app("Keeps a ddpctl cluster's workers and jobs.", "ddp-coordinator");

  app.add_option("--listen", options.listen,
                 "HOST:PORT or unix:/PATH for gRPC; port 0 takes a free one")
      ->capture_default_str();
  app.add_option("--http", options.http, "HOST:PORT for the dashboard and the status API, or off")
      ->capture_default_str();
  app.add_option("--heartbeat-timeout", options.heartbeat_timeout,
                 "Seconds of silence after which a worker is lost")
      ->check(CLI::Range(0.5, 86400.0))
      ->capture_default_str();
  app.add_option("--state", options.state,
                 "The database (default: ~/.local/state/ddpctl/coordinator-PORT.db)")
      ->type_name("PATH");
  app.add_option("--tls-cert", options.tls_certificate, "The certificate, for gRPC and HTTP")
      ->type_name("PATH");
  app.add_option("--tls-key", options.tls_key, "Its key")->type_name("PATH");
  app.add_option("--tokens", options.tokens, "The hashes of the first tokens, from ddpctl init")
      ->type_name("PATH");
  app.add_flag("--insecure", options.insecure, "Listen off loopback even without TLS and tokens");
  app.add_option("--linger", options.linger,
                 "Seconds to go on after SIGTERM, while workers that got it too are leaving")
      ->check(CLI::Range(0.0, 86400.0));
  app.add_option("--keep-jobs", options.keep_jobs, "How many finished jobs to remember")
      ->check(CLI::Range(1, 1'000'000))
      ->capture_default_str();
  app.add_option("--keep-days", options.keep_days, "How long to remember them")
      ->check(CLI::Range(1e-6, 1e6))
      ->capture_default_str();
  app.add_option("--keep-bytes", options.keep_bytes, "Room for uploaded models and results")
      ->capture_default_str();
  return ddp::DaemonMain(app, argc, argv,
                         [&] { return ddp::coordinator::RunCoordinator(options); });
}
