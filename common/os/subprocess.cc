#include "common/os/subprocess.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

namespace ddp {
namespace {

// Runs between fork and exec, where only async-signal-safe calls are allowed.
[[noreturn]] void BecomeChild(pid_t parent, char* const* arguments, char* const* variables,
                              std::vector<std::pair<int, int>>& descriptors, int ruleset) {
  constexpr int kAboveTargets = 64;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  setpgid(0, 0);
  if (ruleset >= 0 && (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
                       syscall(SYS_landlock_restrict_self, ruleset, 0) != 0))
    _exit(126);
  // Sources move out of the way first, since one may sit on another's target.
  for (auto& [target, source] : descriptors) source = fcntl(source, F_DUPFD_CLOEXEC, kAboveTargets);
  for (const auto& [target, source] : descriptors) dup2(source, target);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  signal(SIGPIPE, SIG_DFL);
  signal(SIGINT, SIG_DFL);   // A shell ignores it for what it runs in the background.
  signal(SIGTTOU, SIG_IGN);  // Its group is in the terminal's background.
  execve(arguments[0], arguments, variables);
  constexpr char kComplaint[] =
      "cannot execute the program. If it is a script, check its #! line.\n";
  std::ignore = write(STDERR_FILENO, kComplaint, sizeof kComplaint - 1);
  _exit(127);
}

std::vector<char*> NullTerminated(const std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::transform(words.begin(), words.end(), pointers.begin(),
                 [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  return pointers;
}

}  // namespace

absl::StatusOr<Pipe> Pipe::Create() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return SystemError("cannot create a pipe");
  return Pipe{UniqueFd(ends[0]), UniqueFd(ends[1])};
}

Subprocess::Environment Subprocess::Inherited() {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry)
    variables.insert(
        std::pair<std::string, std::string>(absl::StrSplit(*entry, absl::MaxSplits('=', 1))));
  for (const char* name : {"DDP_TOKEN", "DDP_TOKEN_FILE", "CREDENTIALS_DIRECTORY", "NOTIFY_SOCKET",
                           "WATCHDOG_PID", "WATCHDOG_USEC"})
    variables.erase(name);
  return variables;
}

absl::StatusOr<UniqueFd> Subprocess::Input(const std::string& content) {
  UniqueFd file(memfd_create("stdin", MFD_CLOEXEC));
  DDP_RETURN_IF_ERROR(WriteAll(file.get(), "a program's input", content));
  lseek(file.get(), 0, SEEK_SET);
  return file;
}

absl::StatusOr<std::unique_ptr<Subprocess>> Subprocess::Start(
    const std::vector<std::string>& command, const std::map<int, int>& descriptors,
    const Environment* environment, int ruleset) {
  if (access(command[0].c_str(), X_OK) != 0) return SystemError("cannot run " + command[0]);
  const std::vector<char*> arguments = NullTerminated(command);
  std::vector<std::string> assignments;
  for (const auto& [name, value] : environment != nullptr ? *environment : Inherited())
    assignments.push_back(absl::StrCat(name, "=", value));
  const std::vector<char*> variables = NullTerminated(assignments);
  std::vector<std::pair<int, int>> moves(descriptors.begin(), descriptors.end());

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return SystemError("cannot run " + command[0]);
  if (pid == 0) BecomeChild(parent, arguments.data(), variables.data(), moves, ruleset);
  return std::make_unique<Subprocess>(pid);
}

absl::StatusOr<std::string> Subprocess::Output(const std::vector<std::string>& command,
                                               const std::string& input, int ruleset) {
  // Unlike pipes, files in memory never fill, so the child need not be read while it runs.
  const UniqueFd output(memfd_create("stdout", MFD_CLOEXEC));
  const UniqueFd errors(memfd_create("stderr", MFD_CLOEXEC));
  if (!output.valid() || !errors.valid()) return SystemError("cannot run " + command[0]);
  DDP_ASSIGN_OR_RETURN(const UniqueFd given, Input(input));
  DDP_ASSIGN_OR_RETURN(const auto child, Start(command,
                                               {{STDIN_FILENO, given.get()},
                                                {STDOUT_FILENO, output.get()},
                                                {STDERR_FILENO, errors.get()}},
                                               nullptr, ruleset));
  const absl::Status ending = child->Wait();
  const int fd = ending.ok() ? output.get() : errors.get();
  lseek(fd, 0, SEEK_SET);
  DDP_ASSIGN_OR_RETURN(std::string text, ReadAll(fd, command[0] + "'s output", 1 << 20));
  if (ending.ok()) return text;
  absl::StripAsciiWhitespace(&text);
  return absl::FailedPreconditionError(
      text.empty() ? absl::StrCat(command[0], " ", ending.message()) : text);
}

Subprocess::~Subprocess() {
  Signal(SIGKILL);
  Wait().IgnoreError();
}

void Subprocess::Signal(int signal) {
  const std::lock_guard lock(mutex_);
  if (!wait_status_) kill(pid_, signal);
}

bool Subprocess::HasExited() {
  const std::lock_guard lock(mutex_);
  if (int status = 0; !wait_status_ && waitpid(pid_, &status, WNOHANG) != 0) wait_status_ = status;
  return wait_status_.has_value();
}

absl::Status Subprocess::Wait() {
  // Reaping frees the pid for reuse, so it happens only under the lock that Signal takes.
  siginfo_t unused;
  while (!HasExited()) waitid(P_PID, pid_, &unused, WEXITED | WNOWAIT);
  const int status = *wait_status_;
  if (WIFSIGNALED(status)) {
    return absl::AbortedError(absl::StrCat("was killed by signal ", WTERMSIG(status), " (",
                                           strsignal(WTERMSIG(status)), ")"));
  }
  if (WEXITSTATUS(status) == 0) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat("exited with status ", WEXITSTATUS(status)));
}

}  // namespace ddp
