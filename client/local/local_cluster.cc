#include "client/local/local_cluster.h"

#include <unistd.h>

#include <csignal>
#include <thread>

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>

#include "client/api/coordinator_client.h"
#include "client/local/private_socket.h"
#include "common/base/range.h"
#include "common/base/text.h"
#include "common/job/gpu_probe.h"
#include "common/job/taken_gpus.h"
#include "common/os/cores.h"
#include "common/os/nvml.h"

namespace ddp {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMaxWorkersHere = 256;
constexpr auto kTimeToJoin = std::chrono::seconds(60);
constexpr auto kTimeToLeave = std::chrono::seconds(4);
constexpr auto kPollInterval = std::chrono::milliseconds(5);

// Workers get cores of their own if there are enough. Under a quota they are left unpinned: the
// machine is probably shared, and the kernel knows better which cores are free.
std::vector<std::string> CpuFlags(int workers, int threads, int index) {
  const std::vector<int> cores = AllowedCores();
  const int usable = UsableCores();
  const Range share = EvenShare({0, usable}, workers, index);
  std::string device = "cpu";
  if (usable == std::ssize(cores) && workers * std::max(threads, 1) <= usable) {
    device += ":" + absl::StrJoin(cores.begin() + share.first, cores.begin() + share.end, ",");
  }
  return {"--device", device, "--threads",
          absl::StrCat(threads > 0 ? threads : std::max<int64_t>(share.size(), 1))};
}

// The UUIDs of those that one job can use together.
std::vector<std::string> OneOfEachGpu(const std::vector<v1::Gpu>& gpus) {
  TakenGpus taken;
  std::vector<std::string> uuids;
  for (const v1::Gpu& gpu : gpus) {
    v1::Device device;
    device.set_uuid(gpu.uuid());
    device.set_parent_uuid(ParentGpuOf(gpu.uuid()));
    if (taken.Take(device, "")) uuids.push_back(gpu.uuid());
  }
  return uuids;
}

}  // namespace

absl::StatusOr<LocalPlan> LocalPlan::Make(const LocalOptions& options, const std::string& device) {
  int workers = 0;
  if (options.workers != "auto" &&
      (!absl::SimpleAtoi(options.workers, &workers) || workers < 1 || workers > kMaxWorkersHere)) {
    return BadInput("--local takes auto or a number from 1 to ", kMaxWorkersHere, ", not ",
                    Quoted(options.workers), ".");
  }
  LocalPlan plan;
  if (device != "cpu") {
    const absl::StatusOr<std::vector<v1::Gpu>> gpus = UsableGpus();
    const std::vector<std::string> uuids = OneOfEachGpu(gpus.value_or(std::vector<v1::Gpu>()));
    if (gpus.ok() && workers <= std::ssize(uuids)) {
      for (int index = 0; index < (workers > 0 ? workers : std::ssize(uuids)); ++index) {
        plan.worker_flags.push_back({"--device", uuids[index]});
      }
      return plan;
    }
    plan.why_cpu =
        gpus.ok() ? absl::StrCat("--local ", workers, " needs a GPU a worker, and this host has ",
                                 uuids.size(), uuids.size() < gpus->size() ? kMigCountsOnce : "",
                                 ". Try --local auto")
                  : std::string(gpus.status().message());
    if (device == "cuda") return BadInput("device is cuda, but ", plan.why_cpu, ".");
  }
  workers = std::max(workers, 1);
  for (int index = 0; index < workers; ++index)
    plan.worker_flags.push_back(CpuFlags(workers, options.threads, index));
  return plan;
}

absl::StatusOr<std::unique_ptr<LocalCluster>> LocalCluster::Start(const LocalPlan& plan,
                                                                  bool allow_commands) {
  auto cluster = std::make_unique<LocalCluster>();
  DDP_RETURN_IF_ERROR(cluster->StartCoordinator());
  for (int index = 0; index < std::ssize(plan.worker_flags); ++index) {
    std::vector<std::string> command = {BesideProgram("ddp-worker"),
                                        "--quiet",
                                        "--flags-only",
                                        "--coordinator",
                                        cluster->endpoint_.ToString(),
                                        "--name",
                                        absl::StrCat("local-", index)};
    for (const std::string& flag : plan.worker_flags[index]) command.push_back(flag);
    if (const char* limit = std::getenv("DDP_CACHE_BYTES"))
      command.push_back(absl::StrCat("--cache-bytes=", limit));
    if (allow_commands) command.emplace_back("--allow-commands");
    DDP_ASSIGN_OR_RETURN(auto worker, Subprocess::Start(command, {}));
    cluster->workers_.push_back(std::move(worker));
  }
  return cluster;
}

absl::Status LocalCluster::StartCoordinator() {
  DDP_ASSIGN_OR_RETURN(endpoint_.socket_path, PrivateSocketPath());
  DDP_ASSIGN_OR_RETURN(Pipe output, Pipe::Create());
  DDP_ASSIGN_OR_RETURN(
      coordinator_, Subprocess::Start({BesideProgram("ddp-coordinator"), "--quiet", "--flags-only",
                                       "--listen", endpoint_.ToString(), "--http", "off"},
                                      {{STDOUT_FILENO, output.write.get()}}));
  output.write = UniqueFd();
  // It prints its address once it listens.
  for (char next = 0; read(output.read.get(), &next, 1) == 1;) {
    if (next == '\n') return absl::OkStatus();
  }
  return absl::InternalError("the local coordinator did not start.");
}

absl::Status LocalCluster::AwaitWorkers(const CoordinatorClient& client) {
  for (const auto deadline = Clock::now() + kTimeToJoin; Clock::now() < deadline;) {
    DDP_ASSIGN_OR_RETURN(const v1::ClusterStatus status, client.Status());
    for (size_t index = 0; index < workers_.size(); ++index) {
      if (workers_[index]->HasExited()) {
        return absl::InternalError(
            absl::StrCat("worker local-", index, " ", workers_[index]->Wait().message(), "."));
      }
    }
    if (status.workers_size() == std::ssize(workers_)) return absl::OkStatus();
    std::this_thread::sleep_for(kPollInterval);
  }
  return absl::DeadlineExceededError("the local workers did not join their coordinator.");
}

// Workers get time to end their trainers. Whatever is left, Subprocess kills.
LocalCluster::~LocalCluster() {
  for (const auto& worker : workers_) worker->Signal(SIGTERM);
  const auto deadline = Clock::now() + kTimeToLeave;
  for (const auto& worker : workers_) {
    while (!worker->HasExited() && Clock::now() < deadline)
      std::this_thread::sleep_for(kPollInterval);
  }
  unlink(endpoint_.socket_path.c_str());
}

}  // namespace ddp
