#pragma once

#include <memory>
#include <string>

#include "coordinator/cluster.h"

struct sqlite3;

namespace ddp {

// The coordinator's SQLite database, held by one process at a time.
class Store {
 public:
  // ":memory:" keeps nothing.
  static absl::StatusOr<Store> Open(const std::string& path);

  absl::StatusOr<StoredCluster> Load();

  // In one transaction, which is on disk when this returns.
  absl::Status Apply(const Effects& effects);

 private:
  class Statement;

  absl::Status Prepare();
  absl::Status Execute(const char* sql);
  absl::Status Error() const;

  std::string path_;
  std::shared_ptr<sqlite3> database_;
};

}  // namespace ddp
