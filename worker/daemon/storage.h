#pragma once

#include "common/os/cache.h"
#include "common/storage/object_store.h"

namespace ddp {

// A worker's object store, and the caches that it shares with its host's other workers.
struct Storage {
  Cache objects() const { return {cache + "objects", cache_bytes}; }
  std::string environments() const { return cache + "environments"; }
  // For what the scripts of confined jobs download themselves.
  std::string scripts_cache() const { return cache + "jobs"; }

  ObjectStore store;
  std::string cache;  // With a slash at its end.
  int64_t cache_bytes = 0;
};

}  // namespace ddp
