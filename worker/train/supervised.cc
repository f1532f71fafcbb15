#include "worker/train/supervised.h"

#include <unistd.h>

#include <thread>

#include "common/text.h"
#include "worker/train/daemon_link.h"
#include "worker/train/open_device.h"
#include "worker/train/trainer.h"

namespace ddp {
namespace {

constexpr auto kReportInterval = std::chrono::milliseconds(200);

v1::TrainerExit::Cause CauseOf(const absl::Status& status) {
  if (status.ok()) return v1::TrainerExit::finished;
  if (IsPeerLost(status)) return v1::TrainerExit::peer_lost;
  // A device's or a library's failure is this worker's, not the job's.
  return absl::IsInternal(status) ? v1::TrainerExit::crashed : v1::TrainerExit::job_error;
}

// Ends the process from whichever thread learns first that it should.
class Ending {
 public:
  Ending(DaemonLink& link, Journal& journal) : link_(link), journal_(journal) {}

  [[noreturn]] void With(const absl::Status& status) {
    Exit(CauseOf(status), v1::Job::failed, Printable(status.message()));
  }

  [[noreturn]] void With(const v1::Stop& stop) {
    Exit(v1::TrainerExit::stopped, stop.outcome(), stop.reason());
  }

 private:
  [[noreturn]] void Exit(v1::TrainerExit::Cause cause, v1::Job::State outcome,
                         const std::string& error) {
    first_.lock();
    v1::TrainerEvent event;
    event.mutable_exit()->set_cause(cause);
    event.mutable_exit()->set_error(error);
    if (const auto result = journal_.End(outcome, error))
      *event.mutable_exit()->mutable_result() = *result;
    link_.Report(event);
    _exit(0);  // Other threads may be deep in a step, or waiting for a dead peer.
  }

  DaemonLink& link_;
  Journal& journal_;
  std::mutex first_;
};

}  // namespace

absl::Status TrainForDaemon(const std::string& device_name) {
  DaemonLink link{UniqueFd(kTrainerControlFd)};
  DDP_ASSIGN_OR_RETURN(const v1::Assignment assignment, link.AwaitAssignment());
  Journal journal([&](const v1::TrainerEvent& event) { link.Report(event); });
  Ending ending(link, journal);
  std::thread([&] { ending.With(link.DeliverUntilStop()); }).detach();
  std::thread([&] {
    for (;; std::this_thread::sleep_for(kReportInterval)) link.Report({});
  }).detach();
  // Apart from the heartbeat, which a slow disk must not hold up.
  std::thread([&] {
    for (;; std::this_thread::sleep_for(kReportInterval)) {
      if (const absl::Status status = journal.Flush(); !status.ok()) ending.With(status);
    }
  }).detach();

  const absl::StatusOr<std::unique_ptr<Device>> device = OpenDevice(device_name);
  if (!device.ok()) ending.With(absl::InternalError(device.status().message()));
  const int64_t first = assignment.host_first_rank();
  const Membership membership = {assignment.rank(),
                                 assignment.world_size(),
                                 {first, first + assignment.host_size()},
                                 assignment.address(),
                                 &link};
  ending.With(RunJob(assignment.spec(), membership, **device, journal));
}

}  // namespace ddp
