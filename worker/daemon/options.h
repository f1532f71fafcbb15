#pragma once

#include <string>
#include <vector>

#include "common/base/text.h"
#include "common/os/cache.h"
#include "common/rpc/access.h"

namespace ddp {

// ddp-worker's flags. Empty and zero mean "work it out".
struct WorkerOptions {
  CoordinatorAccess coordinator;
  std::string name;
  std::string host;
  std::string advertise;
  std::string device = "auto";
  int threads = 0;
  bool allow_commands = false;
  std::vector<std::string> read_roots;
  std::vector<std::string> write_roots;
  double keep_days = 30;
  std::string health;
  bool unconfined = false;
  std::string s3_credentials;
  std::string cache;
  std::string cache_bytes = FormatBytes(kUsualCacheBytes);
};

}  // namespace ddp
