#include <CLI/CLI.hpp>

#include "common/daemon_main.h"
#include "common/endpoint.h"
#include "coordinator/server.h"

int main(int argc, char** argv) {
  ddp::CoordinatorOptions options = {
      .listen = ddp::DefaultCoordinator(),
      .http = ddp::Endpoint{"127.0.0.1", ddp::kDefaultHttpPort}.ToString()};
  CLI::App app("Keeps a ddpctl cluster's workers and jobs.", "ddp-coordinator");
  app.set_version_flag("--version", DDP_VERSION);
  app.add_option("--listen", options.listen,
                 "HOST:PORT or unix:/PATH for gRPC; port 0 takes a free one")
      ->capture_default_str();
  app.add_option("--http", options.http, "HOST:PORT for the status API, or off")
      ->capture_default_str();
  app.add_option("--heartbeat-timeout", options.heartbeat_timeout,
                 "Seconds of silence after which a worker is lost")
      ->check(CLI::Range(0.5, 86400.0))
      ->capture_default_str();
  app.add_option("--state", options.state,
                 "The database (default: ~/.local/state/ddpctl/coordinator-PORT.db)");
  bool quiet = false;
  app.add_flag("--quiet", quiet, "Log only errors");
  CLI11_PARSE(app, argc, argv);
  return ddp::DaemonMain(quiet, [&] { return ddp::RunCoordinator(options); });
}
