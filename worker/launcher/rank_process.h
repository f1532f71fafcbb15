#pragma once

#include <array>
#include <optional>

#include "common/os/subprocess.h"
#include "worker/launcher/command_output.h"

namespace ddp {

// One process of a job's command.
class RankProcess {
 public:
  using OnLine = std::function<void(const std::string& line, bool standard_error)>;

  explicit RankProcess(const OnLine& on_line);

  absl::Status Start(std::vector<std::string> words, const Subprocess::Environment& environment);

  // To wait on. One that is closed is -1.
  std::array<int, 2> output_fds() const { return {pipes_[0].get(), pipes_[1].get()}; }
  // Passes on what it has written so far.
  void RelayOutput();
  // Once nothing can write any more.
  void FinishOutput();

  // With `interrupts`, by SIGINT, unless it has a handler for SIGTERM.
  void AskToEnd(bool interrupts);

  Subprocess& process() const { return *process_; }
  TracebackFilter& errors() { return errors_; }

 private:
  TracebackFilter errors_;
  std::array<LineCutter, 2> cutters_;
  std::array<UniqueFd, 2> pipes_;
  std::unique_ptr<Subprocess> process_;
};

}  // namespace ddp
