#pragma once

#include <map>
#include <optional>

#include "common/base/stopwatch.h"
#include "common/os/files.h"
#include "ddp/v1/job.pb.h"

namespace ddp {

// A folder that, first on PYTHONPATH, makes every Python run sitecustomize.py as it starts. Each
// then leaves files there that are named after its process.
class PythonHook {
 public:
  static absl::StatusOr<PythonHook> Write();

  const std::string& path() const { return folder_.path(); }

  // Whether a collective has begun since the previous call.
  bool TakeProgress();

  // Asks every Python under these processes where it is.
  void Ask(const std::vector<pid_t>& commands);
  // A stack for each of those processes, once all have answered or the time is up.
  std::optional<std::vector<v1::Stack>> TakeAnswers();

 private:
  std::string FileOf(pid_t python, absl::string_view kind) const;
  std::string Read(pid_t python, absl::string_view kind) const;
  v1::Stack StackOf(pid_t command, const std::vector<pid_t>& pythons) const;

  ScratchFolder folder_;
  std::string counts_;
  std::vector<std::pair<pid_t, std::vector<pid_t>>> asked_;
  std::optional<Stopwatch> since_asked_;
  bool signalled_ = false;
};

}  // namespace ddp
