#include "common/daemon_main.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "common/rpc.h"
#include "common/signals.h"
#include "common/text.h"

namespace ddp {

int DaemonMain(bool quiet, const std::function<absl::Status()>& run) {
  BlockStopSignals();
  SilenceGrpcLog();
  spdlog::set_default_logger(spdlog::stderr_logger_mt("ddp"));
  spdlog::set_pattern(quiet ? "%v" : "%Y-%m-%d %H:%M:%S.%e %l: %v");
  spdlog::set_level(quiet ? spdlog::level::err : spdlog::level::info);
  const absl::Status status = run();
  if (!status.ok()) spdlog::error("{}", Printable(status.message()));
  return status.ok() ? 0 : 1;
}

}  // namespace ddp
