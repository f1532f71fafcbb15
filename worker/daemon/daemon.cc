#include "worker/daemon/daemon.h"

#include <condition_variable>
#include <filesystem>

#include <spdlog/spdlog.h>

#include "common/base/text.h"
#include "common/os/process_tree.h"
#include "common/os/signals.h"
#include "common/rpc/rpc.h"
#include "common/service/http_server.h"
#include "common/service/systemd.h"
#include "worker/daemon/session.h"

namespace ddp {
namespace {

constexpr int kUsualHealthPort = 7472;
constexpr auto kFirstPause = std::chrono::milliseconds(20);
constexpr auto kLongestPause = std::chrono::milliseconds(1000);

class Daemon {
 public:
  Daemon(Identity identity, Route route, Roots roots, const Storage& storage, double keep_days)
      : identity_(std::move(identity)),
        route_(std::move(route)),
        supervisor_(identity_.trainer_command, identity_.launcher_command, route_, std::move(roots),
                    storage, keep_days) {}

  HttpResponse AnswerProbe(const HttpRequest& request) {
    const bool is_member = supervisor_.IsMember();
    if (request.path != "/healthz" && request.path != "/readyz")
      return HttpResponse::Error(404, "a worker answers /healthz and /readyz.");
    if (request.path == "/readyz" && !is_member)
      return HttpResponse::Error(503, "the worker is not in the cluster.");
    return {"ok\n", "text/plain"};
  }

  absl::Status Run() {
    const StopSignals signals([this](int) { Stop(); });
    TellSystemd("READY=1");  // Its coordinator may start later.
    const auto watchdog = FeedWatchdog([this] { return supervisor_.IsMember(), true; });
    auto pause = kFirstPause;
    std::string complaint;
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      Session& session = session_.emplace(identity_, supervisor_);
      lock.unlock();
      const absl::Status ending = session.Run(DialCoordinator(route_));
      lock.lock();
      if (stopping_) break;
      if (absl::IsInvalidArgument(ending) || absl::IsUnauthenticated(ending) ||
          absl::IsPermissionDenied(ending))
        return Within("coordinator at " + route_.endpoint.ToString(), ending);

      if (session.was_welcomed()) pause = kFirstPause;
      std::string why = absl::IsUnavailable(ending) ? route_.Diagnose(ending.message())
                                                    : Printable(ending.message());
      if (why.empty()) why = "no answer";
      if (std::exchange(complaint, why) != why || session.was_welcomed()) {
        spdlog::warn("coordinator at {}: {}; trying again until it accepts",
                     route_.endpoint.ToString(), why);
        TellSystemd("STATUS=waiting for the coordinator: " + why);
      }
      stopped_.wait_for(lock, pause, [this] { return stopping_; });
      pause = std::min(2 * pause, kLongestPause);
    }
    return absl::OkStatus();
  }

 private:
  void Stop() {
    TellSystemd("STOPPING=1");
    supervisor_.Leave();
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    if (session_) session_->Cancel();
    stopped_.notify_all();
  }

  const Identity identity_;
  const Route route_;
  Supervisor supervisor_;
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool stopping_ = false;
  std::optional<Session> session_;
};

}  // namespace

absl::Status RunDaemon(const WorkerOptions& options) {
  DDP_ASSIGN_OR_RETURN(const Route route, Route::To(options.coordinator));
  DDP_ASSIGN_OR_RETURN(Roots roots, Roots::From(options, !route.token.empty()));
  const Storage storage = {
      ObjectStore(options.s3_credentials),
      std::filesystem::absolute(options.cache.empty() ? CacheFolder() : options.cache)
              .lexically_normal() /
          "",
      ParseBytes(options.cache_bytes).value_or(0)};
  if (storage.cache_bytes == 0)
    return BadInput("--cache-bytes is ", Quoted(options.cache_bytes),
                    ". Write a size, such as 100GB.");
  if (!options.s3_credentials.empty())
    DDP_RETURN_IF_ERROR(Within("--s3-credentials", storage.store.Settings().status()));
  DDP_ASSIGN_OR_RETURN(Identity identity, Identity::Establish(options, roots));
  spdlog::info("worker {} owns {}", identity.hello.name(), identity.hello.device().description());
  if (options.device == "auto" && identity.hello.device().kind() == "cpu") {
    spdlog::info("no GPU: {}", identity.hello.device().why_cpu());
  }
  if (identity.hello.device().failed_probe()) {
    spdlog::warn(
        "this worker computes other bits than it should ({}), so it gets no ONNX job. Check the "
        "processor, and libraries in LD_PRELOAD.",
        identity.hello.device().fingerprint());
  }
  if (!options.advertise.empty()) {
    if (const absl::Status usable = CheckCanListen({options.advertise, 0}); !usable.ok()) {
      spdlog::warn("--advertise: {}. Jobs that span hosts will fail on this worker.",
                   Printable(usable.message()));
    }
  }
  AdoptOrphans();
  Daemon daemon(std::move(identity), route, std::move(roots), storage, options.keep_days);
  std::shared_ptr<HttpServer> probes;
  if (!options.health.empty()) {
    DDP_ASSIGN_OR_RETURN(Endpoint where,
                         Within("--health", ParseEndpoint(options.health, kUsualHealthPort)));
    DDP_ASSIGN_OR_RETURN(
        probes, Within("--health", HttpServer::Start(
                                       where, {}, std::bind_front(&Daemon::AnswerProbe, &daemon))));
  }
  return daemon.Run();
}

}  // namespace ddp
