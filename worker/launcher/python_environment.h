#pragma once

#include "common/os/cache.h"
#include "common/os/subprocess.h"

namespace ddp {

// The virtual environment of a job with `requirements`. A host builds it once, with uv, from the
// worker's python3.
class PythonEnvironment {
 public:
  // `variables` are the command's. It calls `on_build` if there is none in the cache.
  static absl::StatusOr<PythonEnvironment> Obtain(const std::string& lock,
                                                  const Subprocess::Environment& variables,
                                                  const std::function<void()>& on_build,
                                                  const std::stop_token& stop);

  void Activate(Subprocess::Environment& variables) const;

 private:
  Cache::Lease lease_;
};

}  // namespace ddp
