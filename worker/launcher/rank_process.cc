#include "worker/launcher/rank_process.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "common/os/process_tree.h"
#include "worker/launcher/environment.h"

namespace ddp {
namespace {

// Only `ddpctl run --local` gives its workers this variable.
UniqueFd OpenInput() {
  const char* path = std::getenv("DDP_STDIN");
  // A pipe that has lost its writer would otherwise never open.
  UniqueFd input(path == nullptr ? -1 : open(path, O_RDONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC));
  if (!input.valid()) return UniqueFd(open("/dev/null", O_RDONLY | O_CLOEXEC));
  fcntl(input.get(), F_SETFL, 0);
  return input;
}

}  // namespace

RankProcess::RankProcess(const OnLine& on_line)
    : errors_([on_line](const std::string& line) { on_line(line, true); }),
      cutters_{LineCutter([on_line](const std::string& line) { on_line(line, false); }),
               LineCutter([this](const std::string& line) { errors_.Take(line); })} {}

absl::Status RankProcess::Start(std::vector<std::string> words,
                                const Subprocess::Environment& environment) {
  DDP_ASSIGN_OR_RETURN(words[0], FindProgram(words[0], environment));
  DDP_ASSIGN_OR_RETURN(Pipe output, Pipe::Create());
  DDP_ASSIGN_OR_RETURN(Pipe errors, Pipe::Create());
  const UniqueFd input = OpenInput();
  DDP_ASSIGN_OR_RETURN(process_, Subprocess::Start(words,
                                                   {{STDIN_FILENO, input.get()},
                                                    {STDOUT_FILENO, output.write.get()},
                                                    {STDERR_FILENO, errors.write.get()}},
                                                   &environment));
  pipes_ = {std::move(output.read), std::move(errors.read)};
  for (const UniqueFd& pipe : pipes_) fcntl(pipe.get(), F_SETFL, O_NONBLOCK);
  return absl::OkStatus();
}

void RankProcess::RelayOutput() {
  std::string block;
  for (size_t i = 0; i < pipes_.size(); ++i) {
    if (!pipes_[i].valid()) continue;
    block.resize(std::max(fcntl(pipes_[i].get(), F_GETPIPE_SZ), 1 << 16));  // One read empties it.
    const ssize_t count = read(pipes_[i].get(), block.data(), block.size());
    if (count > 0) cutters_[i].Take({block.data(), static_cast<size_t>(count)});
    if (count == 0) pipes_[i] = UniqueFd();
  }
  cutters_[0].ShowPrompt();
}

void RankProcess::FinishOutput() {
  RelayOutput();
  for (LineCutter& cutter : cutters_) cutter.Finish();
}

void RankProcess::AskToEnd(bool interrupts) {
  if (process_->HasExited()) return;
  const int signal = interrupts && !Handles(process_->pid(), SIGTERM) ? SIGINT : SIGTERM;
  kill(process_->pid(), SIGCONT);
  // It may not have made its group yet.
  if (kill(-process_->pid(), signal) != 0) process_->Signal(signal);
}

}  // namespace ddp
