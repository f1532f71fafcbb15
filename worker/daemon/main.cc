#include <CLI/CLI.hpp>

#include "common/rpc/settings.h"
#include "common/service/daemon_main.h"
#include "worker/daemon/daemon.h"

int main(int argc, char** argv) {
  ddp::WorkerOptions options;
  CLI::App app("Lends one device to a ddpctl cluster, and runs its jobs.", "ddp-worker");
  ddp::AddAccessFlags(app, options.coordinator);
  app.add_option("--device", options.device,
                 "auto (a free GPU, else the CPU), N or cuda:N, a GPU's UUID, cpu, or cpu:0-3")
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
  app.add_option("--read-root", options.read_roots,
                 "A folder or s3:// prefix that jobs may read; may be repeated")
      ->type_name("PATH");
  app.add_option("--write-root", options.write_roots,
                 "A folder or s3:// prefix that jobs may read and write; may be repeated")
      ->type_name("PATH");
  app.add_flag("--unconfined", options.unconfined,
               "Let jobs use every file, even with a token; for a cluster with one user")
      ->excludes("--read-root", "--write-root");
  app.add_option("--s3-credentials", options.s3_credentials,
                 "A file like ~/.aws/credentials, which no job can read")
      ->type_name("PATH");
  app.add_option("--cache", options.cache,
                 "For objects and Python environments (default: ~/.cache/ddpctl)")
      ->type_name("PATH");
  app.add_option("--cache-bytes", options.cache_bytes, "The most that each of those two may take")
      ->capture_default_str();
  app.add_option("--keep-days", options.keep_days,
                 "How long outputs stay in the worker's own folder")
      ->check(CLI::Range(1e-6, 1e6))
      ->capture_default_str();
  app.add_option("--health", options.health, "Where to answer /healthz and /readyz")
      ->type_name("HOST:PORT");
  return ddp::DaemonMain(app, argc, argv, [&] { return ddp::RunDaemon(options); });
}
