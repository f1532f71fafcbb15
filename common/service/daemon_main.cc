#include "common/service/daemon_main.h"

#include <sys/prctl.h>

#include <CLI/CLI.hpp>
#include <absl/strings/match.h>
#include <absl/time/time.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "common/base/text.h"
#include "common/job/json.h"
#include "common/os/signals.h"
#include "common/rpc/rpc.h"
#include "common/rpc/settings.h"

namespace ddp {
namespace {

// The word after "job " or "worker " at the start of a message, as a JSON field.
std::string Subject(absl::string_view message) {
  for (const std::string kind : {"job", "worker"}) {
    if (!absl::StartsWith(message, kind + " ")) continue;
    message.remove_prefix(kind.size() + 1);
    return absl::StrCat(
        ",\"", kind,
        "\":", JsonString(message.substr(0, message.find_first_of(kind == "job" ? ": " : " "))));
  }
  return "";
}

class JsonLines : public spdlog::formatter {
 public:
  void format(const spdlog::details::log_msg& entry, spdlog::memory_buf_t& out) override {
    const absl::string_view message(entry.payload.data(), entry.payload.size());
    const std::string line = absl::StrCat(
        "{\"time\":\"",
        absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromChrono(entry.time), absl::UTCTimeZone()),
        "\",\"level\":\"", spdlog::level::to_string_view(entry.level).data(), "\",\"program\":\"",
        entry.logger_name.data(), "\"", Subject(message), ",\"message\":", JsonString(message),
        "}\n");
    out.append(line.data(), line.data() + line.size());
  }

  std::unique_ptr<spdlog::formatter> clone() const override {
    return std::make_unique<JsonLines>();
  }
};

}  // namespace

int DaemonMain(CLI::App& app, int argc, char** argv, const std::function<absl::Status()>& run) {
  std::string config;
  std::string log_format = "text";
  bool quiet = false;
  bool flags_only = false;
  app.set_version_flag("--version", DDP_VERSION);
  app.add_option("--config", config, "A YAML file of flags")->type_name("PATH");
  app.add_option("--log-format", log_format, "json writes an object a line")
      ->check(CLI::IsMember({"text", "json"}));
  app.add_flag("--quiet", quiet, "Log only errors");
  app.add_flag("--flags-only", flags_only, "Take no flags from the environment");
  app.footer("Each flag can also come from the environment: --log-format is DDP_LOG_FORMAT.");
  CLI11_PARSE(app, argc, argv);
  absl::Status status = flags_only ? absl::OkStatus() : ApplySettings(app, config);

  // Otherwise a job, which runs as the same user, could read a token out of this process.
  if (!flags_only) prctl(PR_SET_DUMPABLE, 0);
  BlockStopSignals();
  SilenceGrpcLog();
  spdlog::set_default_logger(spdlog::stderr_logger_mt(app.get_name()));
  spdlog::set_pattern(quiet ? "%v" : "%Y-%m-%d %H:%M:%S.%e %l: %v");
  if (log_format == "json") spdlog::set_formatter(std::make_unique<JsonLines>());
  spdlog::set_level(quiet ? spdlog::level::err : spdlog::level::info);
  if (status.ok()) status = run();
  if (!status.ok()) spdlog::error("{}", Printable(status.message()));
  return status.ok() ? 0 : 1;
}

}  // namespace ddp
