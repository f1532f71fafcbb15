#include "worker/daemon/identity.h"

#include <unistd.h>

#include <climits>
#include <filesystem>
#include <fstream>

#include <absl/strings/str_split.h>

#include "common/base/digest.h"
#include "common/base/text.h"
#include "common/job/gpu_probe.h"
#include "common/os/nvml.h"
#include "common/os/pages.h"
#include "common/os/subprocess.h"
#include "worker/daemon/device_claim.h"

namespace ddp {
namespace {

std::string HostName() {
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, HOST_NAME_MAX);
  return Printable(name);
}

// Shared memory is handed over on an abstract socket, which reaches one network namespace.
std::string HostId(const std::string& host) {
  std::error_code ignored;
  return Digest()
      .Add(host)
      .Add(ReadSystemFile("/proc/sys/kernel/random/boot_id"))
      .Add(std::filesystem::read_symlink("/proc/self/ns/net", ignored).string())
      .Hex();
}

// A worker whose jobs could not open its GPU must not register.
absl::StatusOr<v1::Device> DescribeAsAJob(const DeviceClaim& claim, const Roots& roots) {
  const std::optional<Landlock> rules = claim.uuid.empty() ? std::nullopt : roots.ToLandlock();
  const absl::StatusOr<v1::Device> device =
      DescribeDevice(claim.trainer_device, rules ? rules->fd() : -1);
  if (device.ok() || !rules) return device;
  return BadInput("a trainer that is held to the roots cannot open ", claim.trainer_device,
                  ". If it lacks a file that exists, give that file's folder as a --read-root. ",
                  "It said: ", device.status().message());
}

std::string ModelOf(const v1::Device& device) {
  if (device.kind() != "cpu") return device.description();
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    if (line.starts_with("model name")) return Printable(line.substr(line.find(": ") + 2));
  }
  return "CPU";
}

// Builds between two releases have one version.
std::string Build() {
  const Pages program = Pages::MapFile("/proc/self/exe").value_or(Pages());
  return DDP_VERSION "+" + Digest().Add(program.text()).Hex().substr(0, 7);
}

// PyTorch's is from the package's files, since importing it takes seconds.
void AddPythonVersions(v1::Device& device) {
  const char* program =
      "import sys, importlib.metadata as packages\n"
      "print('%d.%d' % sys.version_info[:2], *[each.version for each in "
      "packages.distributions(name='torch')][:1], end='')";
  const std::pair<std::string, std::string> versions = absl::StrSplit(
      Printable(Subprocess::Output({"/usr/bin/env", "python3", "-c", program}).value_or("")), ' ');
  device.set_python(versions.first);
  device.set_pytorch(versions.second);
}

}  // namespace

absl::StatusOr<Identity> Identity::Establish(const WorkerOptions& options, const Roots& roots) {
  DDP_ASSIGN_OR_RETURN(DeviceClaim claim,
                       Within("--device " + options.device, ClaimDevice(options)));
  Identity identity = {.trainer_command = {TrainerPath(), "train", claim.trainer_device},
                       .gpu_lock = std::move(claim.lock)};
  v1::Hello& hello = identity.hello;
  DDP_ASSIGN_OR_RETURN(*hello.mutable_device(), DescribeAsAJob(claim, roots));
  hello.mutable_device()->set_uuid(claim.uuid);
  hello.mutable_device()->set_parent_uuid(ParentGpuOf(claim.uuid));
  hello.mutable_device()->set_why_cpu(claim.why_cpu);
  if (!claim.uuid.empty()) identity.gpu_monitor = GpuMonitor::Open(claim.uuid);
  hello.set_host(options.host.empty() ? HostName() : Printable(options.host));
  hello.set_host_id(HostId(hello.host()));
  hello.set_name(options.name.empty() ? absl::StrCat(hello.host(), "-", getpid())
                                      : Printable(options.name));
  hello.set_incarnation(RandomBits());
  hello.set_address(Printable(options.advertise));
  hello.set_pid(getpid());
  hello.set_protocol(kWorkerProtocol);
  hello.set_build(Build());
  hello.set_allows_commands(options.allow_commands);
  if (!options.allow_commands) return identity;
  identity.launcher_command = {BesideProgram("ddp-launcher"), claim.trainer_device, claim.uuid};
  hello.mutable_device()->set_model(ModelOf(hello.device()));
  // A private cluster has one Python, and should start at once.
  if (!options.coordinator.address.starts_with("unix:")) AddPythonVersions(*hello.mutable_device());
  return identity;
}

}  // namespace ddp
