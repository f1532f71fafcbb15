#include "worker/launcher/running_command.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "common/os/process_tree.h"

namespace ddp {
namespace {

constexpr double kGraceSeconds = 30;  // As torchrun's.

}  // namespace

RunningCommand::~RunningCommand() {
  ranks_.clear();
  KillDescendants();
}

absl::Status RunningCommand::Add(const std::vector<std::string>& words,
                                 const Subprocess::Environment& environment,
                                 const RankProcess::OnLine& on_line) {
  return ranks_.emplace_back(on_line).Start(words, environment);
}

std::vector<int> RunningCommand::output_fds() const {
  std::vector<int> fds;
  for (const RankProcess& rank : ranks_)
    std::ranges::copy(rank.output_fds(), std::back_inserter(fds));
  return fds;
}

std::vector<pid_t> RunningCommand::pids() const {
  std::vector<pid_t> found;
  for (const RankProcess& rank : ranks_) found.push_back(rank.process().pid());
  return found;
}

void RunningCommand::RelayOutput() {
  for (RankProcess& rank : ranks_) rank.RelayOutput();
}

void RunningCommand::ReleaseOldErrors() {
  for (RankProcess& rank : ranks_) {
    if (!rank.process().HasExited()) rank.errors().ReleaseIfOld();
  }
}

void RunningCommand::Terminate(bool interrupts) {
  terminating_ = true;
  End(interrupts);
}

void RunningCommand::End(bool interrupts) {
  if (!since_asked_) {
    since_asked_.emplace();
    for (RankProcess& rank : ranks_) rank.AskToEnd(interrupts);
  } else if (since_asked_->Seconds() > kGraceSeconds) {
    for (const RankProcess& rank : ranks_) rank.process().Signal(SIGKILL);
  }
}

bool RunningCommand::is_dying() const { return IsDying(ranks_.front().process().pid()); }

// Those that we adopt are ours to reap.
void RunningCommand::ReapOrphans() const {
  const auto pid_of = [](const RankProcess& rank) { return rank.process().pid(); };
  for (siginfo_t ended = {};
       waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid != 0 &&
       std::ranges::count(ranks_, ended.si_pid, pid_of) == 0;
       ended = {}) {
    waitpid(ended.si_pid, nullptr, 0);
  }
}

std::optional<absl::Status> RunningCommand::Ending() {
  ReapOrphans();
  std::optional<int> bystander;  // One that only lost a peer.
  int place = 0;
  size_t exited = 0;
  for (auto rank = ranks_.begin(); rank != ranks_.end(); ++rank, ++place) {
    if (!rank->process().HasExited()) continue;
    ++exited;
    rank->RelayOutput();
    if (rank->process().Wait().ok()) continue;
    std::optional<int>& first = rank->errors().blames_a_peer() ? bystander : culprit_;
    first = first.value_or(place);
  }
  if (culprit_) End(/*interrupts=*/false);
  if (exited < ranks_.size()) return std::nullopt;
  KillDescendants();
  if (!culprit_) culprit_ = bystander;
  for (RankProcess& rank : ranks_) {
    rank.FinishOutput();
    if (!culprit_ && !terminating_) rank.errors().Release();
  }
  return std::next(ranks_.begin(), culprit())->process().Wait();
}

}  // namespace ddp
