#include "worker/daemon/identity.h"

#include <unistd.h>

#include <climits>
#include <filesystem>

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>

#include "common/cores.h"
#include "common/digest.h"
#include "common/subprocess.h"
#include "common/text.h"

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

absl::Status TakeDevice(const std::string& choice) {
  const std::string lower = absl::AsciiStrToLower(choice);
  absl::string_view device = lower;
  if (device == "auto" || device == "cpu") return absl::OkStatus();
  if (!absl::ConsumePrefix(&device, "cpu:")) {
    return BadInput(Quoted(choice), " is not a device of this build. Use auto, cpu or cpu:0-3.");
  }
  DDP_ASSIGN_OR_RETURN(const std::vector<int> cores, ParseCoreList(device));
  return PinToCores(cores);
}

}  // namespace

absl::StatusOr<Identity> Identity::Establish(const WorkerOptions& options) {
  DDP_RETURN_IF_ERROR(Within("--device", TakeDevice(options.device)));
  const std::string threads = absl::StrCat(options.threads > 0 ? options.threads : UsableCores());
  const std::string trainer = BesideProgram("ddp-trainer");
  DDP_ASSIGN_OR_RETURN(const std::string device,
                       Subprocess::Output({trainer, "describe", threads}));

  Identity identity = {.trainer_command = {trainer, "train", threads}};
  v1::Hello& hello = identity.hello;
  if (!hello.mutable_device()->ParseFromString(device)) {
    return absl::InternalError(trainer + " does not belong to this version. Install both again.");
  }
  hello.set_host(options.host.empty() ? HostName() : Printable(options.host));
  hello.set_host_id(HostId(hello.host()));
  hello.set_name(options.name.empty() ? absl::StrCat(hello.host(), "-", getpid())
                                      : Printable(options.name));
  hello.set_incarnation(RandomBits());
  hello.set_address(Printable(options.advertise));
  hello.set_pid(getpid());
  return identity;
}

}  // namespace ddp
