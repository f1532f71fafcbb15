#include "worker/engine/train/supervised.h"

#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <thread>

#include <absl/strings/numbers.h>

#include "common/base/text.h"
#include "worker/engine/backend/open_device.h"
#include "worker/engine/train/own_loss.h"
#include "worker/engine/train/trainer.h"
#include "worker/runtime/comm/whereabouts.h"
#include "worker/runtime/elastic/daemon_link.h"

namespace ddp::engine {
namespace {

constexpr auto kWatchInterval = std::chrono::milliseconds(20);
constexpr double kHangSeconds = 120;  // Well beyond what compiling a large model takes.

class SupervisedRun {
 public:
  absl::Status Serve(const std::string& device_name, Prober probe) {
    link_.StartHeartbeat(/*master=*/0);
    ReportLackOfMemory();
    std::optional<runtime::Doing> loading(std::in_place, "loading the job", -1,
                                          runtime::Doing::kLongWork);
    const absl::StatusOr<v1::Prepare> given = link_.AwaitJob();
    if (!given.ok()) Obey({});  // It was stopped while its daemon fetched the model.
    const v1::Prepare& job = *given;
    std::thread([this] { Obey(link_.Listen()); }).detach();

    const absl::StatusOr<std::unique_ptr<Device>> device = OpenDevice(device_name);
    if (!device.ok()) Fail(absl::InternalError(device.status().message()));
    const absl::StatusOr<v1::Device> probed = probe(**device);
    if (!probed.ok()) Fail(absl::InternalError(probed.status().message()));
    const absl::StatusOr<Workload> workload = LoadAndTry(job.spec(), **device);
    if (!workload.ok()) Fail(workload.status());
    Trainer trainer(*workload, **device, probed->fingerprint(), link_, job);
    session_ = &trainer.session();
    v1::TrainerEvent ready;
    ready.set_ready(workload->ContentDigest());
    *ready.mutable_device() = *probed;
    link_.Report(ready);
    loading.reset();
    while (true) FollowNextOrder(trainer, (*device)->traits().kind == "cuda");
  }

 private:
  // Any thread may be the one that gets no memory.
  void ReportLackOfMemory() {
    static runtime::DaemonLink& link = link_;
    static const std::terminate_handler usual = std::set_terminate([] {
      try {
        if (std::current_exception()) throw;
      } catch (const std::bad_alloc&) {
        v1::TrainerEvent event;
        event.mutable_exit()->set_cause(v1::TrainerExit::crashed);
        event.mutable_exit()->set_out_of_memory(true);
        link.Report(event);
        _exit(0);
      } catch (...) {
        usual();
      }
      usual();
    });
  }

  // Ranks but the first stay after the last step: if that one dies now, they finish the job.
  void FollowNextOrder(Trainer& trainer, bool on_gpu) {
    runtime::ElasticSession& session = trainer.session();
    if (const std::optional<v1::Stop> stop = session.AwaitGeneration()) {
      const absl::Status saved = trainer.Save(stop->generation());
      if (absl::IsDataLoss(saved) || !session.RefusesToLeave(saved)) Obey(*stop);
      return;
    }
    std::jthread watchdog;
    if (on_gpu) watchdog = std::jthread([&](const std::stop_token& done) { Watch(trainer, done); });
    const absl::Status status = trainer.Run();
    watchdog.request_stop();
    if (status.ok() && session.leads()) Exit(v1::TrainerExit::finished, v1::Job::succeeded, "");
    if (status.ok()) return;
    if (absl::IsCancelled(status) || !CheckDataIsUnchanged().ok()) Obey({});
    if (!runtime::IsPeerLost(status)) Fail(status);
    session.Stall(status);
  }

  // The driver can block for ever behind a dead peer, while the heartbeat goes on. Time is counted
  // in ticks, so that suspending the machine is no hang.
  void Watch(Trainer& trainer, const std::stop_token& done) {
    constexpr double kPatientSteps = 10;
    const char* given = std::getenv("DDP_GPU_HANG_SECONDS");
    double patience = 0;
    if (given == nullptr || !absl::SimpleAtod(given, &patience)) patience = kHangSeconds;
    for (double late = 0; !done.stop_requested(); std::this_thread::sleep_for(kWatchInterval)) {
      if (trainer.session().over().stop_requested())
        late += std::chrono::duration<double>(kWatchInterval).count();
      if (late <= patience + kPatientSteps * trainer.longest_step_seconds()) continue;
      trainer.session().recorder().Warn(
          absl::StrCat("this trainer has been stuck on its GPU for ", std::lround(late),
                       " s since its generation ended, so it starts again"));
      Obey({});  // A peer's death is no crash of this worker's.
    }
  }

  // A device's or a library's failure is this worker's, and the job may go on without it.
  [[noreturn]] void Fail(const absl::Status& status) {
    if (absl::IsInternal(status))
      Exit(v1::TrainerExit::crashed, v1::Job::unknown, Printable(status.message()));
    Exit(v1::TrainerExit::job_error, v1::Job::failed, Printable(status.message()));
  }

  [[noreturn]] void Obey(const v1::Stop& stop) {
    Exit(v1::TrainerExit::stopped, stop.outcome(), stop.reason());
  }

  // Ends the process, from whichever thread learns first that it should.
  [[noreturn]] void Exit(v1::TrainerExit::Cause cause, v1::Job::State outcome,
                         const std::string& error) {
    exiting_.lock();
    runtime::ElasticSession* session = session_;
    const absl::Status data = CheckDataIsUnchanged();
    if (data.ok() || outcome != v1::Job::unknown) {
      link_.ReportExit(cause, error,
                       session != nullptr ? session->recorder().End(outcome, error) : std::nullopt);
    } else {
      v1::TrainerEvent event;
      event.mutable_exit()->set_cause(v1::TrainerExit::stopped);
      event.mutable_exit()->set_error(Printable(data.message()));
      event.mutable_exit()->set_spoils_state(true);
      link_.Report(event);
    }
    _exit(0);  // Other threads may be deep in a step, or waiting for a dead peer.
  }

  runtime::DaemonLink link_{UniqueFd(kTrainerControlFd)};
  std::atomic<runtime::ElasticSession*> session_ = nullptr;  // Once the job is loaded.
  std::mutex exiting_;
};

}  // namespace

absl::Status TrainForDaemon(const std::string& device_name, Prober probe) {
  return SupervisedRun().Serve(device_name, probe);
}

}  // namespace ddp::engine
