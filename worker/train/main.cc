// The child that a worker daemon starts for each job. Its arguments are the daemon's business:
//   ddp-trainer describe THREADS    writes a ddp.v1.Device to standard output
//   ddp-trainer train THREADS       talks to the daemon on kTrainerControlFd

#include <unistd.h>

#include <csignal>
#include <iostream>
#include <thread>

#include <absl/strings/numbers.h>

#include "common/text.h"
#include "ddp/v1/cluster.pb.h"
#include "worker/train/daemon_link.h"
#include "worker/train/open_device.h"
#include "worker/train/trainer.h"

namespace ddp {
namespace {

constexpr auto kReportInterval = std::chrono::milliseconds(200);

// Ends the process from whichever thread learns first that it should.
class Ending {
 public:
  Ending(DaemonLink& link, Journal& journal) : link_(link), journal_(journal) {}

  [[noreturn]] void With(const absl::Status& status) {
    const v1::TrainerExit::Cause failure =
        IsPeerLost(status) ? v1::TrainerExit::peer_lost : v1::TrainerExit::job_error;
    Exit(status.ok() ? v1::TrainerExit::finished : failure, v1::Job::failed,
         Printable(status.message()));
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

absl::Status Train(Device& device) {
  DaemonLink link{UniqueFd(kTrainerControlFd)};
  DDP_ASSIGN_OR_RETURN(const v1::Assignment assignment, link.AwaitAssignment());
  Journal journal(FullFingerprint(device),
                  [&](const v1::TrainerEvent& event) { link.Report(event); });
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

  const int64_t first = assignment.host_first_rank();
  const Membership membership = {assignment.rank(),
                                 assignment.world_size(),
                                 {first, first + assignment.host_size()},
                                 assignment.address(),
                                 &link};
  ending.With(RunJob(assignment.spec(), membership, device, journal));
}

absl::Status Describe(const Device& device) {
  v1::Device description;
  description.set_kind(device.traits().kind);
  description.set_description(device.traits().description);
  description.set_fingerprint(FullFingerprint(device));
  return WriteAll(STDOUT_FILENO, "the description", description.SerializeAsString());
}

absl::Status Main(const std::vector<std::string>& arguments) {
  int threads = 0;
  if (arguments.size() != 2 || !absl::SimpleAtoi(arguments[1], &threads) || threads < 1) {
    return BadInput(
        "ddp-trainer is started by ddp-worker. To train, run: ddpctl submit JOB --local 1");
  }
  DDP_ASSIGN_OR_RETURN(const std::unique_ptr<Device> device, OpenDevice(threads));
  return arguments[0] == "describe" ? Describe(*device) : Train(*device);
}

}  // namespace
}  // namespace ddp

int main(int argc, char** argv) {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // A file-size limit is then an error like a full disk.
  const absl::Status status = ddp::Main({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << ddp::Printable(status.message()) << '\n';
  return status.ok() ? 0 : 1;
}
