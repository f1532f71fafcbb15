#pragma once

#include <optional>

#include "common/job/object_path.h"
#include "worker/daemon/options.h"
#include "worker/daemon/sandbox/landlock.h"

namespace ddp {

// Where jobs may read and write.
class Roots {
 public:
  // A worker with a token allows only the roots that it was given, even if those are none.
  static absl::StatusOr<Roots> From(const WorkerOptions& options, bool has_token);

  bool confines() const { return confines_; }

  // By its spelling or where it leads.
  bool ClaimsForWriting(const std::string& path) const;

  // Paths that are empty pass.
  absl::Status Check(const v1::JobSpec& spec) const;

  // Whether a path without links lies in a root for writing.
  bool MayWrite(const std::string& real) const;

  // Nothing unless it confines, and the kernel can.
  std::optional<Landlock> ToLandlock() const;

 private:
  struct Root {
    std::string spelled;
    std::string real;
    bool writable;
  };

  absl::Status Add(const std::string& path, bool writable);
  absl::Status KeepSecrets(const WorkerOptions& options);
  bool Allows(const std::string& real, bool writing) const;
  // Whether it, or a folder or link on the way to it, lies in a root for writing. It must exist.
  bool JobsCanAlter(const std::string& path) const;
  absl::Status CheckPath(const std::string& key, const std::string& path, bool writing) const;

  bool confines_ = false;
  std::vector<Root> roots_;
  std::vector<std::pair<ObjectPath, bool>> prefixes_;  // With whether jobs may write there.
  std::vector<std::string> secrets_;
};

// Each of a job's data paths, after its key.
std::vector<std::pair<std::string, std::string>> DataPathsOf(const v1::JobSpec& spec,
                                                             bool expanded);

}  // namespace ddp
