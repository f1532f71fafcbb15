#pragma once

#include <array>
#include <optional>

#include "common/os/process_tree.h"
#include "common/os/subprocess.h"
#include "worker/launcher/command_output.h"

namespace ddp {

// One start of a job's command, with every process that descends from it.
class RunningCommand {
 public:
  using OnLine = std::function<void(const std::string& line, bool standard_error)>;

  explicit RunningCommand(const OnLine& on_line);
  ~RunningCommand();

  absl::Status Start(std::vector<std::string> words, const Subprocess::Environment& environment);

  // To wait on. One that is closed is -1.
  std::array<int, 2> output_fds() const { return {pipes_[0].get(), pipes_[1].get()}; }
  // Passes on what it has written so far.
  void RelayOutput();

  // Asks it to end and, when called again after a grace period, kills it.
  void Terminate();
  bool terminating() const { return since_asked_.has_value(); }

  bool is_dying() const { return IsDying(process_->pid()); }
  // How it ended, once it has. Its descendants are gone by then, and its output is complete.
  std::optional<absl::Status> Ending();

  TracebackFilter& errors() { return errors_; }

 private:
  TracebackFilter errors_;
  std::array<LineCutter, 2> cutters_;
  std::array<UniqueFd, 2> pipes_;
  std::unique_ptr<Subprocess> process_;
  std::optional<Stopwatch> since_asked_;
};

}  // namespace ddp
