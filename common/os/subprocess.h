#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/os/files.h"

namespace ddp {

struct Pipe {
  UniqueFd read;
  UniqueFd write;

  static absl::StatusOr<Pipe> Create();
};

// A child that cannot outlive its parent: the kernel kills it when the thread that started it
// ends, even by SIGKILL. It has its own process group, so a Ctrl-C reaches only the parent.
// Thread-safe.
class Subprocess {
 public:
  using Environment = std::map<std::string, std::string>;

  // `descriptors` maps the child's numbers to ours. No shell is involved. Without `environment`,
  // the child gets Inherited(). `ruleset` is a Landlock ruleset that binds it.
  static absl::StatusOr<std::unique_ptr<Subprocess>> Start(const std::vector<std::string>& command,
                                                           const std::map<int, int>& descriptors,
                                                           const Environment* environment = nullptr,
                                                           int ruleset = -1);

  // Our environment, without credentials and without what systemd meant for this process alone.
  static Environment Inherited();

  // A file in memory, to serve as a child's standard input.
  static absl::StatusOr<UniqueFd> Input(const std::string& content);

  // Runs a command to its end. Returns its standard output, or an error with its standard error.
  static absl::StatusOr<std::string> Output(const std::vector<std::string>& command,
                                            const std::string& input = "", int ruleset = -1);

  explicit Subprocess(pid_t pid) : pid_(pid) {}
  // Kills the child if it still runs.
  ~Subprocess();

  void Signal(int signal);

  bool HasExited();

  pid_t pid() const { return pid_; }

  // Blocks until the child ends. The error says how: "was killed by signal 9 (Killed)".
  absl::Status Wait();

 private:
  const pid_t pid_;
  std::mutex mutex_;
  std::optional<int> wait_status_;
};

}  // namespace ddp
