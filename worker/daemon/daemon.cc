#include "worker/daemon/daemon.h"

#include <condition_variable>

#include <spdlog/spdlog.h>

#include "common/process_tree.h"
#include "common/rpc.h"
#include "common/signals.h"
#include "common/text.h"
#include "worker/daemon/session.h"

namespace ddp {
namespace {

constexpr auto kFirstPause = std::chrono::milliseconds(20);
constexpr auto kLongestPause = std::chrono::milliseconds(1000);

class Daemon {
 public:
  Daemon(Identity identity, Endpoint coordinator)
      : identity_(std::move(identity)), coordinator_(std::move(coordinator)) {}

  absl::Status Run() {
    const StopSignals signals([this](int) { Stop(); });
    auto pause = kFirstPause;
    std::string complaint;
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      Session& session = session_.emplace(identity_, runner_);
      lock.unlock();
      const absl::Status ending = session.Run(DialCoordinator(coordinator_));
      lock.lock();
      if (stopping_) break;
      if (absl::IsInvalidArgument(ending)) return ending;

      if (session.was_welcomed()) pause = kFirstPause;
      const std::string why =
          absl::IsUnavailable(ending) ? "no answer" : Printable(ending.message());
      if (std::exchange(complaint, why) != why || session.was_welcomed()) {
        spdlog::warn("coordinator at {}: {}; trying again until it accepts",
                     coordinator_.ToString(), why);
      }
      stopped_.wait_for(lock, pause, [this] { return stopping_; });
      pause = std::min(2 * pause, kLongestPause);
    }
    return absl::OkStatus();
  }

 private:
  void Stop() {
    runner_.Leave();
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    if (session_) session_->Cancel();
    stopped_.notify_all();
  }

  const Identity identity_;
  const Endpoint coordinator_;
  Runner runner_{identity_.trainer_command, identity_.launcher_command};
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool stopping_ = false;
  std::optional<Session> session_;
};

}  // namespace

absl::Status RunDaemon(const WorkerOptions& options) {
  DDP_ASSIGN_OR_RETURN(
      const Endpoint coordinator,
      Within("--coordinator", ParseEndpoint(options.coordinator, kDefaultRpcPort)));
  DDP_ASSIGN_OR_RETURN(Identity identity, Identity::Establish(options));
  spdlog::info("worker {} owns {}", identity.hello.name(), identity.hello.device().description());
  if (options.device == "auto" && identity.hello.device().kind() == "cpu") {
    spdlog::info("no GPU: {}", identity.hello.device().why_cpu());
  }
  if (!options.advertise.empty()) {
    if (const absl::Status usable = CheckCanListen({options.advertise, 0}); !usable.ok()) {
      spdlog::warn("--advertise: {}. Jobs that span hosts will fail on this worker.",
                   Printable(usable.message()));
    }
  }
  AdoptOrphans();
  return Daemon(std::move(identity), coordinator).Run();
}

}  // namespace ddp
