#pragma once

#include <mutex>

#include "common/base/range.h"
#include "common/base/stopwatch.h"
#include "common/os/files.h"
#include "common/storage/s3_request.h"

namespace ddp {

struct StoredObject {
  std::string key;
  int64_t bytes = 0;
  std::string etag;
};

// How long a caller puts up with a store that is down or busy.
struct Patience {
  std::stop_token stop;
  // Hears of each failed try, with the seconds since the first, and says whether to make another.
  std::function<bool(const absl::Status&, double seconds)> tries_again =
      [](const absl::Status&, double seconds) { return seconds < 10; };
};

// S3, or a store that speaks its protocol. Errors are Perform's, and name the object. Thread-safe.
class ObjectStore {
 public:
  // As in S3Settings::Load. The credentials are read again every few seconds, as they may be
  // renewed.
  explicit ObjectStore(std::string credentials_file = "")
      : credentials_file_(std::move(credentials_file)) {}

  absl::StatusOr<S3Settings> Settings() const;

  absl::StatusOr<StoredObject> Head(const ObjectPath& path, const Patience& patience) const;
  // All whose keys begin with that of `prefix`, in their order.
  absl::StatusOr<std::vector<StoredObject>> List(const ObjectPath& prefix,
                                                 const Patience& patience) const;

  // For a small object. The answer has its `etag`.
  absl::StatusOr<S3Response> Get(const ObjectPath& path, const Patience& patience) const;
  // Writes those bytes of that very version to the same place in the file.
  absl::Status GetRange(const std::string& bucket, const StoredObject& object, Range range, int fd,
                        const Patience& patience) const;

  // Only if the object has that ETag or, with "", does not exist. Otherwise it is Aborted.
  absl::Status PutIf(const ObjectPath& path, absl::string_view content, const std::string& etag,
                     const Patience& patience) const;
  // The object appears whole or not at all.
  absl::StatusOr<StoredObject> Put(const ObjectPath& path, const OpenFile& file,
                                   const Patience& patience) const;
  absl::Status Delete(const ObjectPath& path, const Patience& patience) const;

 private:
  absl::StatusOr<S3Response> Call(const S3Request& request, const Patience& patience) const;
  absl::Status PutParts(const ObjectPath& path, absl::string_view content,
                        const std::string& upload, const Patience& patience) const;

  const std::string credentials_file_;
  mutable std::mutex mutex_;
  mutable std::optional<S3Settings> settings_;
  mutable Stopwatch since_read_;
};

// For S3's limits: parts of 5 MiB or more, and at most 10,000 of them.
int64_t PartBytesFor(int64_t object_bytes);

// Calls `task` for each number below `count`, on several connections, until one fails.
absl::Status OnConnections(int64_t count, int connections, const Patience& patience,
                           const std::function<absl::Status(int64_t, const Patience&)>& task);

}  // namespace ddp
