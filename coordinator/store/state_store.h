#pragma once

#include <functional>
#include <string>

#include "coordinator/core/cluster.h"
#include "coordinator/store/database.h"

namespace ddp::coordinator {

// What the coordinator must remember. Each change is on disk when its call returns.
class StateStore {
 public:
  static absl::StatusOr<StateStore> Open(const std::string& path);

  // Up to schema 2, this database held the scripts' folders. `store` gets each serialised
  // ShippedFolder, and returns the artifact that now has it.
  absl::Status MoveFolders(
      const std::function<absl::StatusOr<std::string>(const std::string&)>& store);

  // Without the histories of finished jobs.
  absl::StatusOr<StoredCluster> Load();
  absl::StatusOr<JobHistory> LoadHistory(const std::string& id);

  // In one transaction.
  absl::Status Apply(const Effects& effects);

  absl::StatusOr<std::vector<v1::StoredToken>> LoadTokens();
  absl::Status SaveToken(const v1::StoredToken& token);

  const Database& database() const { return database_; }

 private:
  absl::Status Damaged(const std::string& what) const;

  Database database_;
};

}  // namespace ddp::coordinator
