#include "worker/launcher/running_command.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "common/os/process_tree.h"
#include "worker/launcher/environment.h"

namespace ddp {
namespace {

constexpr double kGraceSeconds = 10;

}  // namespace

RunningCommand::RunningCommand(const OnLine& on_line)
    : errors_([on_line](const std::string& line) { on_line(line, true); }),
      cutters_{LineCutter([on_line](const std::string& line) { on_line(line, false); }),
               LineCutter([this](const std::string& line) { errors_.Take(line); })} {}

RunningCommand::~RunningCommand() {
  process_ = nullptr;
  KillDescendants();
}

absl::Status RunningCommand::Start(std::vector<std::string> words,
                                   const Subprocess::Environment& environment) {
  DDP_ASSIGN_OR_RETURN(words[0], FindProgram(words[0], environment));
  DDP_ASSIGN_OR_RETURN(Pipe output, Pipe::Create());
  DDP_ASSIGN_OR_RETURN(Pipe errors, Pipe::Create());
  const UniqueFd nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  DDP_ASSIGN_OR_RETURN(process_, Subprocess::Start(words,
                                                   {{STDIN_FILENO, nothing.get()},
                                                    {STDOUT_FILENO, output.write.get()},
                                                    {STDERR_FILENO, errors.write.get()}},
                                                   &environment));
  pipes_ = {std::move(output.read), std::move(errors.read)};
  for (const UniqueFd& pipe : pipes_) fcntl(pipe.get(), F_SETFL, O_NONBLOCK);
  return absl::OkStatus();
}

void RunningCommand::RelayOutput() {
  std::string block;
  for (size_t i = 0; i < pipes_.size(); ++i) {
    if (!pipes_[i].valid()) continue;
    block.resize(std::max(fcntl(pipes_[i].get(), F_GETPIPE_SZ), 1 << 16));  // One read empties it.
    const ssize_t count = read(pipes_[i].get(), block.data(), block.size());
    if (count > 0) cutters_[i].Take({block.data(), static_cast<size_t>(count)});
    if (count == 0) pipes_[i] = UniqueFd();
  }
}

void RunningCommand::Terminate() {
  if (!since_asked_) {
    since_asked_.emplace();
    kill(process_->pid(), SIGCONT);
    // It may not have made its group yet.
    if (kill(-process_->pid(), SIGTERM) != 0) process_->Signal(SIGTERM);
  } else if (since_asked_->Seconds() > kGraceSeconds) {
    process_->Signal(SIGKILL);
  }
}

std::optional<absl::Status> RunningCommand::Ending() {
  // The orphans that we adopt are ours to reap.
  for (siginfo_t ended = {}; waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 &&
                             ended.si_pid != 0 && ended.si_pid != process_->pid();
       ended = {}) {
    waitpid(ended.si_pid, nullptr, 0);
  }
  if (!process_->HasExited()) return std::nullopt;
  KillDescendants();
  RelayOutput();
  for (LineCutter& cutter : cutters_) cutter.Finish();
  return process_->Wait();
}

}  // namespace ddp
