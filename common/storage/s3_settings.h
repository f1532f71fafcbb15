#pragma once

#include <string>

#include "common/base/status.h"

namespace ddp {

struct S3Settings {
  // The credentials are those of `file` if one is named. Otherwise they are the environment's, or
  // else the shared credentials file's. Without any, requests are not signed.
  static absl::StatusOr<S3Settings> Load(const std::string& file);

  std::string key_id;
  std::string secret;
  std::string session_token;
  std::string region;
  std::string endpoint;  // Empty for Amazon's own.
};

// AWS_SHARED_CREDENTIALS_FILE, or else ~/.aws/credentials.
std::string SharedCredentialsFile();

}  // namespace ddp
