#pragma once

#include "common/os/cache.h"
#include "common/storage/object_store.h"
#include "ddp/v1/job.pb.h"

namespace ddp {

// A job reads its data at random, so its objects are copied into the host's cache first. An entry
// is named after the keys and ETags in it, so it never changes. They stay while this lives.
class Stager {
 public:
  // Called from any thread, a few times a second.
  using OnProgress = std::function<void(const v1::Staging&)>;
  // The files that a model or a checkpoint at that local path needs beside it.
  using Companions = std::function<absl::StatusOr<std::vector<std::string>>(
      const std::string& key, const std::string& path)>;

  Stager(const ObjectStore& store, Cache cache, OnProgress on_progress, Companions companions)
      : store_(store),
        cache_(std::move(cache)),
        on_progress_(std::move(on_progress)),
        companions_(std::move(companions)) {}

  // Puts local paths in place of the job's s3:// inputs.
  absl::Status Stage(v1::JobSpec& spec, const Patience& patience);
  // The same for one: an object, a folder or a pattern. `key` is its place in a job file.
  absl::Status Stage(const std::string& key, std::string& path, const Patience& patience);

  // Puts the objects' paths back. These two are thread-safe.
  void Translate(std::string& text) const;
  void Release();

 private:
  absl::StatusOr<std::vector<StoredObject>> Find(const ObjectPath& path,
                                                 const Patience& patience) const;
  // Returns the folder that stands for the bucket.
  absl::StatusOr<std::string> Hold(const ObjectPath& path, const std::vector<StoredObject>& objects,
                                   const Patience& patience);

  const ObjectStore& store_;
  const Cache cache_;
  const OnProgress on_progress_;
  const Companions companions_;
  mutable std::mutex mutex_;
  std::vector<UniqueFd> leases_;
  std::vector<std::pair<std::string, std::string>> translations_;
};

// Each object becomes folder/KEY, without the first `cut` bytes of its key. One that is there is
// skipped, and none appears before it is whole. `on_bytes` hears how many there are so far.
absl::Status DownloadObjects(const ObjectStore& store, const std::string& bucket,
                             const std::vector<StoredObject>& objects, size_t cut,
                             const std::string& folder,
                             const std::function<void(int64_t)>& on_bytes,
                             const Patience& patience);

// Asks the engine, which is held to `ruleset`.
absl::StatusOr<std::vector<std::string>> CompanionsOf(const std::string& key,
                                                      const std::string& path, int ruleset);

}  // namespace ddp
