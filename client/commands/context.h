#pragma once

#include "client/api/coordinator_client.h"

namespace ddp {

// What every command can be told, besides its own options.
struct Context {
  absl::StatusOr<CoordinatorClient> Connect() const;
  // Prints `message` if JSON was asked for, otherwise `words`.
  void Print(const google::protobuf::Message& message, const std::string& words) const;

  CoordinatorAccess coordinator;
  bool json = false;
};

// A command's exit status, or an error that is still to be shown.
using ExitStatus = absl::StatusOr<int>;

// A job file, and its --set flags.
struct JobFile {
  absl::StatusOr<v1::JobSpec> Load() const;

  std::string path;
  std::vector<std::string> overrides;
};

// Reads "4" or "2-8".
absl::StatusOr<std::pair<int, int>> ParseWorkerRange(const std::string& text);

}  // namespace ddp
