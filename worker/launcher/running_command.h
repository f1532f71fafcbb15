#pragma once

#include <list>

#include "worker/launcher/rank_process.h"

namespace ddp {

// One start of a job's command on this worker: a process for each of its ranks, and all that
// descend from them.
class RunningCommand {
 public:
  ~RunningCommand();

  absl::Status Add(const std::vector<std::string>& words,
                   const Subprocess::Environment& environment, const RankProcess::OnLine& on_line);

  std::vector<int> output_fds() const;
  std::vector<pid_t> pids() const;
  void RelayOutput();
  void ReleaseOldErrors();

  // Asks them to end and, when called again after a grace period, kills them.
  void Terminate(bool interrupts);
  bool terminating() const { return terminating_; }
  bool is_dying() const;

  // How it ended, once all have. One that fails ends the others, and is then the one that counts.
  // The descendants are gone by then, and the output is complete.
  std::optional<absl::Status> Ending();

  // Those of the process that counts, and its place among this worker's.
  TracebackFilter& errors() { return std::next(ranks_.begin(), culprit())->errors(); }
  int culprit() const { return culprit_.value_or(0); }

 private:
  void End(bool interrupts);
  void ReapOrphans() const;

  std::list<RankProcess> ranks_;
  bool terminating_ = false;
  std::optional<Stopwatch> since_asked_;
  std::optional<int> culprit_;
};

}  // namespace ddp
