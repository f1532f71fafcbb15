#include <CLI/CLI.hpp>

#include "common/daemon_main.h"
#include "common/endpoint.h"
#include "worker/daemon/daemon.h"

int main(int argc, char** argv) {
  ddp::WorkerOptions options = {.coordinator = ddp::DefaultCoordinator()};
  CLI::App app("Lends one device to a ddpctl cluster, and runs its jobs.", "ddp-worker");
  app.set_version_flag("--version", DDP_VERSION);
  app.add_option("--coordinator", options.coordinator, "The coordinator's HOST:PORT")
      ->envname("DDP_COORDINATOR")
      ->capture_default_str();
  app.add_option("--device", options.device,
                 "auto (a free GPU, else the CPU), cuda:N, a GPU's UUID, cpu, or cpu:0-3")
      ->capture_default_str();
  app.add_option("--threads", options.threads,
                 "CPU threads (default: its cores, within the cgroup's quota)")
      ->check(CLI::Range(1, 1024));
  app.add_option("--name", options.name, "A name that no other worker has (default: HOST-PID)");
  app.add_option("--host", options.host,
                 "Workers share memory only within a host (default: the host name)");
  app.add_option(
      "--advertise", options.advertise,
      "The address for other hosts' trainers (default: the one that reaches the coordinator)");
  app.add_flag("--allow-commands", options.allow_commands,
               "Run jobs' own programs, with this user's rights");
  bool quiet = false;
  app.add_flag("--quiet", quiet, "Log only errors");
  CLI11_PARSE(app, argc, argv);
  return ddp::DaemonMain(quiet, [&] { return ddp::RunDaemon(options); });
}
