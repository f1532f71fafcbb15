#pragma once

#include "common/storage/stager.h"

namespace ddp {

// For the commands that run the engine on this host. With the user's own credentials, it copies
// s3:// paths into the cache that this host's workers use too.
class StagedFiles {
 public:
  StagedFiles();

  absl::Status Stage(v1::JobSpec& spec) { return stager_.Stage(spec, {}); }
  absl::Status Stage(const std::string& key, std::string& path) {
    return stager_.Stage(key, path, {});
  }

 private:
  ObjectStore store_;
  Stager stager_;
};

}  // namespace ddp
