#pragma once

#include <functional>
#include <mutex>
#include <set>

#include "coordinator/store/database.h"
#include "ddp/v1/parcel.pb.h"

namespace ddp::coordinator {

// Uploaded models and scripts, and handed-in results. They have a database of their own, so that a
// large one holds up no job. Thread-safe.
class ArtifactStore {
 public:
  enum class Need { kNone, kNice, kMust };
  // `job` is empty for an upload.
  using Judge = std::function<Need(const std::string& id, const std::string& job)>;

  static absl::StatusOr<std::unique_ptr<ArtifactStore>> Open(const std::string& path,
                                                             int64_t max_bytes, Judge judge);

  // Keeps all that `read` gives, or nothing.
  absl::StatusOr<v1::ParcelReceipt> Receive(const std::string& id, const std::string& job,
                                            const std::function<bool(v1::FileChunk&)>& read);
  absl::Status Send(const std::string& id, const std::function<bool(const v1::FileChunk&)>& write);

  // For an upload that no job came to use.
  absl::Status Discard(const std::string& id);

  absl::Status BackUp(const std::string& path, const std::function<bool()>& goes_on) {
    return database_.CopyTo(path, mutex_, goes_on);
  }

  bool Has(const std::string& id);
  bool IsArriving(const std::string& id);

  // Drops what nobody needs and then, until a fifth of the room is free, the oldest that can go.
  absl::Status Sweep();

 private:
  absl::Status Append(const std::string& id, int64_t part, const v1::FileChunk& chunk);
  // Needs the lock.
  absl::Status Remove(const std::string& id);

  int64_t max_bytes_ = 0;
  Judge judge_;
  std::mutex mutex_;  // Taken before the ClusterHost's.
  Database database_;
  int64_t bytes_ = 0;
  std::set<std::string> arriving_;
};

}  // namespace ddp::coordinator
