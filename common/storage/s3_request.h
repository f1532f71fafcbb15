#pragma once

#include <functional>
#include <map>
#include <stop_token>

#include "common/job/object_path.h"
#include "common/storage/s3_settings.h"

// One signed HTTP request to an object store.

namespace ddp {

struct S3Request {
  const char* method = "GET";
  ObjectPath path;
  std::map<std::string, std::string> query;  // Sorted, as libcurl before 8.3 leaves that to us.
  std::vector<std::string> headers;
  absl::string_view body;
  // If set, it takes a successful answer's body, piece by piece. Each try starts at offset 0.
  std::function<absl::Status(int64_t offset, absl::string_view bytes)> sink;
};

struct S3Response {
  std::map<std::string, std::string> headers;  // By their names in lower case.
  std::string body;
};

// Unavailable means that another try may succeed, NotFound that there is no such key, and Aborted
// that a condition did not hold.
absl::StatusOr<S3Response> Perform(const S3Settings& settings, const S3Request& request,
                                   const std::stop_token& stop);

}  // namespace ddp
