#include "coordinator/store/state_store.h"

#include "common/job/job_check.h"

namespace ddp::coordinator {
namespace {

constexpr int kApplicationId = 0x44445043;  // "DDPC"

constexpr const char* kMigrations[] = {
    R"(CREATE TABLE jobs (id INTEGER PRIMARY KEY, stored_job BLOB NOT NULL);
       CREATE TABLE folders (job INTEGER PRIMARY KEY, shipped_folder BLOB NOT NULL);
       CREATE TABLE benched_workers (name TEXT PRIMARY KEY, state INTEGER NOT NULL))",
    "CREATE TABLE tokens (sha256 TEXT PRIMARY KEY, stored_token BLOB NOT NULL)",
    "ALTER TABLE folders RENAME TO folders_to_move"};

}  // namespace

absl::StatusOr<StateStore> StateStore::Open(const std::string& path) {
  StateStore store;
  DDP_ASSIGN_OR_RETURN(store.database_, Database::Open(path, kApplicationId, kMigrations));
  return store;
}

absl::Status StateStore::Damaged(const std::string& what) const {
  return absl::DataLossError(
      absl::StrCat(database_.path(), ": ", what,
                   " is damaged. Restore the file from a backup, or choose another --state."));
}

// A crash halfway leaves a folder in both places, and the copy that no job names is swept away.
absl::Status StateStore::MoveFolders(
    const std::function<absl::StatusOr<std::string>(const std::string&)>& store) {
  while (true) {
    v1::StoredJob row;
    {
      Statement next(
          database_,
          "SELECT id, stored_job, shipped_folder FROM jobs, folders_to_move WHERE id = job");
      if (!next.NextRow()) return next.Finish();
      if (!row.ParseFromString(next.BytesAt(1))) return Damaged("job " + next.BytesAt(0));
      DDP_ASSIGN_OR_RETURN(*row.mutable_upload_id(), store(next.BytesAt(2)));
    }
    DDP_RETURN_IF_ERROR(Apply({.stores = {row}}));
    DDP_RETURN_IF_ERROR(Statement(database_, "DELETE FROM folders_to_move WHERE job = ?")
                            .Text(row.job().id())
                            .Finish());
  }
}

absl::StatusOr<StoredCluster> StateStore::Load() {
  StoredCluster stored;
  Statement jobs(database_, "SELECT id, stored_job FROM jobs ORDER BY id");
  while (jobs.NextRow()) {
    v1::StoredJob& row = stored.jobs.emplace_back();
    if (!row.ParseFromString(jobs.BytesAt(1))) return Damaged("job " + jobs.BytesAt(0));
    if (IsFinal(row.job().state())) JobHistory::TakeFrom(row);
  }
  DDP_RETURN_IF_ERROR(jobs.Finish());
  Statement workers(database_, "SELECT name, state FROM benched_workers");
  while (workers.NextRow())
    stored.cordoned[workers.BytesAt(0)] = static_cast<v1::Worker::State>(workers.IntAt(1));
  DDP_RETURN_IF_ERROR(workers.Finish());
  return stored;
}

absl::StatusOr<JobHistory> StateStore::LoadHistory(const std::string& id) {
  Statement query(database_, "SELECT stored_job FROM jobs WHERE id = ?");
  v1::StoredJob row;
  if (!query.Text(id).NextRow() || !row.ParseFromString(query.BytesAt(0)))
    return Damaged("job " + id);
  return JobHistory::TakeFrom(row);
}

absl::StatusOr<std::vector<v1::StoredToken>> StateStore::LoadTokens() {
  std::vector<v1::StoredToken> tokens;
  Statement query(database_, "SELECT stored_token FROM tokens");
  while (query.NextRow()) {
    if (!tokens.emplace_back().ParseFromString(query.BytesAt(0))) return Damaged("a token");
  }
  DDP_RETURN_IF_ERROR(query.Finish());
  return tokens;
}

absl::Status StateStore::SaveToken(const v1::StoredToken& token) {
  const std::string bytes = token.SerializeAsString();
  return Statement(database_, "REPLACE INTO tokens VALUES (?, ?)")
      .Text(token.sha256())
      .Blob(bytes)
      .Finish();
}

absl::Status StateStore::Apply(const Effects& effects) {
  if (effects.stores.empty() && effects.cordons.empty() && effects.forgotten_jobs.empty())
    return absl::OkStatus();
  DDP_RETURN_IF_ERROR(database_.Execute("BEGIN"));
  for (const v1::StoredJob& job : effects.stores) {
    const std::string bytes = job.SerializeAsString();
    DDP_RETURN_IF_ERROR(Statement(database_, "REPLACE INTO jobs VALUES (?, ?)")
                            .Text(job.job().id())
                            .Blob(bytes)
                            .Finish());
  }
  for (const int64_t id : effects.forgotten_jobs) {
    DDP_RETURN_IF_ERROR(Statement(database_, "DELETE FROM jobs WHERE id = ?").Int(id).Finish());
  }
  for (const auto& [name, state] : effects.cordons) {
    DDP_RETURN_IF_ERROR(
        state == v1::Worker::idle
            ? Statement(database_, "DELETE FROM benched_workers WHERE name = ?").Text(name).Finish()
            : Statement(database_, "REPLACE INTO benched_workers VALUES (?, ?)")
                  .Text(name)
                  .Int(state)
                  .Finish());
  }
  return database_.Execute("COMMIT");
}

}  // namespace ddp::coordinator
