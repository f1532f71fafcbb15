#include "common/os/signals.h"

#include <pthread.h>
#include <unistd.h>

#include <csignal>

namespace ddp {
namespace {

sigset_t StopSignalSet() {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGINT);
  sigaddset(&set, SIGTERM);
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&set, SIGHUP);  // nohup keeps its meaning.
  return set;
}

struct sigaction displaced = {};
std::atomic<pid_t> obeyed = 0;
std::atomic<bool> diverted = false;

void OnSigterm(int number, siginfo_t* sender, void* context) {
  if (sender->si_pid != getpid() && (obeyed == 0 || sender->si_pid != obeyed)) {
    diverted = true;
  } else if ((displaced.sa_flags & SA_SIGINFO) != 0) {
    displaced.sa_sigaction(number, sender, context);
  } else if (displaced.sa_handler == SIG_DFL) {
    signal(number, SIG_DFL);
    raise(number);
  } else if (displaced.sa_handler != SIG_IGN) {
    displaced.sa_handler(number);
  }
}

}  // namespace

void DivertForeignSigterm(pid_t master) {
  obeyed = master;
  struct sigaction action = {};
  sigaction(SIGTERM, nullptr, &action);
  if (action.sa_sigaction == OnSigterm) return;
  displaced = action;
  action.sa_sigaction = OnSigterm;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGTERM, &action, nullptr);
}

bool TakeForeignSigterm() { return diverted.exchange(false); }

void BlockStopSignals() {
  const sigset_t set = StopSignalSet();
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  signal(SIGPIPE, SIG_IGN);
}

StopSignals::StopSignals(std::function<void(int)> on_signal)
    : thread_([this, on_signal = std::move(on_signal)] {
        const sigset_t set = StopSignalSet();
        for (int signal = 0; sigwait(&set, &signal) == 0 && !closing_;) on_signal(signal);
      }) {}

StopSignals::~StopSignals() {
  closing_ = true;
  pthread_kill(thread_.native_handle(), SIGINT);
  thread_.join();
}

}  // namespace ddp
