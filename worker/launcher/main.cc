// Runs a job's command for ddp-worker. Its arguments are no public interface.

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>

#include <csignal>
#include <iostream>

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include "common/os/process_tree.h"
#include "worker/launcher/launcher.h"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "To run a command, use ddpctl run.\n";
    return 2;
  }
  // It must outlive a daemon that is killed, for long enough to end the command's processes.
  prctl(PR_SET_PDEATHSIG, 0);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGHUP, [](int) {});
  ddp::AdoptOrphans();
  // A command can then read the terminal, although it is not in its foreground.
  if (std::getenv("DDP_STDIN") != nullptr)
    ioctl(ddp::UniqueFd(open("/dev/tty", O_RDONLY | O_CLOEXEC)).get(), TIOCNOTTY);
  ddp::WorkerDevice device = {.gpu = argv[2]};
  if (!absl::SimpleAtoi(absl::StripPrefix(argv[1], "cpu:"), &device.threads)) device.threads = 1;
  ddp::Launcher(device).Run();
  return 0;
}
