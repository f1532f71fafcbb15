#include "coordinator/store.h"

#include <sqlite3.h>

#include <filesystem>

namespace ddp {
namespace {

constexpr int kApplicationId = 0x44445043;  // "DDPC"
constexpr int kSchemaVersion = 1;

constexpr char kSchema[] = R"(
  CREATE TABLE jobs (id INTEGER PRIMARY KEY, stored_job BLOB NOT NULL);
  CREATE TABLE folders (job INTEGER PRIMARY KEY, shipped_folder BLOB NOT NULL);
  CREATE TABLE benched_workers (name TEXT PRIMARY KEY, state INTEGER NOT NULL);
)";

}  // namespace

class Store::Statement {
 public:
  Statement(const Store& store, const char* sql) : store_(store) {
    result_ = sqlite3_prepare_v2(store.database_.get(), sql, -1, &statement_, nullptr);
  }
  ~Statement() { sqlite3_finalize(statement_); }

  // The text must outlive the statement.
  Statement& Text(const std::string& text) {
    sqlite3_bind_text64(statement_, ++bound_, text.data(), text.size(), nullptr, SQLITE_UTF8);
    return *this;
  }
  Statement& Blob(const std::string& bytes) {
    sqlite3_bind_blob64(statement_, ++bound_, bytes.data(), bytes.size(), nullptr);
    return *this;
  }
  Statement& Int(int64_t number) {
    sqlite3_bind_int64(statement_, ++bound_, number);
    return *this;
  }

  bool NextRow() {
    return (result_ == SQLITE_OK || result_ == SQLITE_ROW) &&
           (result_ = sqlite3_step(statement_)) == SQLITE_ROW;
  }
  int IntAt(int column) const { return sqlite3_column_int(statement_, column); }
  std::string BytesAt(int column) const {
    const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_, column));
    return {bytes, bytes + sqlite3_column_bytes(statement_, column)};
  }

  absl::Status Finish() {
    while (NextRow()) {
    }
    return result_ == SQLITE_DONE ? absl::OkStatus() : store_.Error();
  }

 private:
  const Store& store_;
  sqlite3_stmt* statement_ = nullptr;
  int result_ = SQLITE_OK;
  int bound_ = 0;
};

absl::StatusOr<Store> Store::Open(const std::string& path) {
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
  Store store;
  store.path_ = path;
  sqlite3* database = nullptr;
  const int opened = sqlite3_open(path.c_str(), &database);
  store.database_.reset(database, sqlite3_close);
  DDP_RETURN_IF_ERROR(opened == SQLITE_OK ? store.Prepare() : store.Error());
  return store;
}

// Nothing is changed before the file is known to be ours.
absl::Status Store::Prepare() {
  DDP_RETURN_IF_ERROR(Execute("PRAGMA locking_mode = EXCLUSIVE"));
  Statement query(*this,
                  "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
                  "FROM pragma_application_id, pragma_user_version");
  if (!query.NextRow()) return Error();
  const bool ours = query.IntAt(0) == kApplicationId;
  const int version = query.IntAt(1);
  const bool empty = query.IntAt(2) == 0;
  DDP_RETURN_IF_ERROR(query.Finish());
  if (!ours && !empty)
    return BadInput(path_, " is another program's database. Choose another --state.");
  if (version > kSchemaVersion)
    return BadInput(path_, " has schema ", version, ", from a later ddpctl. Upgrade this one.");
  DDP_RETURN_IF_ERROR(
      Execute("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; BEGIN EXCLUSIVE"));
  if (empty) {
    DDP_RETURN_IF_ERROR(Execute(absl::StrCat(kSchema, "PRAGMA application_id = ", kApplicationId,
                                             "; PRAGMA user_version = ", kSchemaVersion)
                                    .c_str()));
  }
  return Execute("COMMIT");
}

absl::StatusOr<StoredCluster> Store::Load() {
  StoredCluster stored;
  Statement jobs(*this, "SELECT id, stored_job FROM jobs ORDER BY id");
  while (jobs.NextRow()) {
    if (!stored.jobs.emplace_back().ParseFromString(jobs.BytesAt(1))) {
      return BadInput(path_, ": job ", jobs.IntAt(0),
                      " is damaged. Restore the file from a backup, or choose another --state.");
    }
  }
  DDP_RETURN_IF_ERROR(jobs.Finish());
  Statement folders(*this, "SELECT job, shipped_folder FROM folders");
  while (folders.NextRow()) stored.folders[folders.BytesAt(0)] = folders.BytesAt(1);
  DDP_RETURN_IF_ERROR(folders.Finish());
  Statement workers(*this, "SELECT name, state FROM benched_workers");
  while (workers.NextRow())
    stored.benched[workers.BytesAt(0)] = static_cast<v1::Worker::State>(workers.IntAt(1));
  DDP_RETURN_IF_ERROR(workers.Finish());
  return stored;
}

absl::Status Store::Apply(const Effects& effects) {
  if (effects.stores.empty() && effects.benches.empty() && effects.forgotten_jobs.empty())
    return absl::OkStatus();
  DDP_RETURN_IF_ERROR(Execute("BEGIN"));
  for (const v1::StoredJob& job : effects.stores) {
    const std::string bytes = job.SerializeAsString();
    DDP_RETURN_IF_ERROR(Statement(*this, "REPLACE INTO jobs VALUES (?, ?)")
                            .Text(job.job().id())
                            .Blob(bytes)
                            .Finish());
  }
  for (const auto& [id, bytes] : effects.folders) {
    DDP_RETURN_IF_ERROR(
        bytes.empty()
            ? Statement(*this, "DELETE FROM folders WHERE job = ?").Text(id).Finish()
            : Statement(*this, "REPLACE INTO folders VALUES (?, ?)").Text(id).Blob(bytes).Finish());
  }
  for (const int64_t id : effects.forgotten_jobs) {
    DDP_RETURN_IF_ERROR(Statement(*this, "DELETE FROM jobs WHERE id = ?").Int(id).Finish());
  }
  for (const auto& [name, state] : effects.benches) {
    DDP_RETURN_IF_ERROR(
        state == v1::Worker::idle
            ? Statement(*this, "DELETE FROM benched_workers WHERE name = ?").Text(name).Finish()
            : Statement(*this, "REPLACE INTO benched_workers VALUES (?, ?)")
                  .Text(name)
                  .Int(state)
                  .Finish());
  }
  return Execute("COMMIT");
}

absl::Status Store::Execute(const char* sql) {
  return sqlite3_exec(database_.get(), sql, nullptr, nullptr, nullptr) == SQLITE_OK
             ? absl::OkStatus()
             : Error();
}

absl::Status Store::Error() const {
  if (sqlite3_errcode(database_.get()) == SQLITE_BUSY) {
    return BadInput("another coordinator is using ", path_,
                    ". Stop it, or choose another --state.");
  }
  return BadInput("cannot use ", path_, ": ", sqlite3_errmsg(database_.get()),
                  ". Check the disk, or choose another --state.");
}

}  // namespace ddp
