#include "coordinator/store/database.h"

#include <fcntl.h>
#include <sqlite3.h>

#include <filesystem>
#include <thread>

#include "common/os/files.h"

namespace ddp::coordinator {

absl::StatusOr<Database> Database::Open(const std::string& path, int application_id,
                                        std::span<const char* const> migrations) {
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
  // Jobs' variables and models are in it, so other users may not read it.
  if (!path.empty() && path != ":memory:")
    UniqueFd(open(path.c_str(), O_CREAT | O_EXCL | O_CLOEXEC, 0600)).valid();
  Database database;
  database.path_ = path;
  sqlite3* connection = nullptr;
  const int opened = sqlite3_open(path.c_str(), &connection);
  database.connection_.reset(connection, sqlite3_close);
  DDP_RETURN_IF_ERROR(opened == SQLITE_OK ? database.Prepare(application_id, migrations)
                                          : database.Error());
  return database;
}

// Nothing is changed before the file is known to be ours.
absl::Status Database::Prepare(int application_id, std::span<const char* const> migrations) const {
  DDP_RETURN_IF_ERROR(Execute("PRAGMA locking_mode = EXCLUSIVE"));
  Statement query(*this,
                  "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
                  "FROM pragma_application_id, pragma_user_version");
  if (!query.NextRow()) return Error();
  const bool ours = query.IntAt(0) == application_id;
  const bool empty = query.IntAt(2) == 0;
  const int64_t version = ours ? query.IntAt(1) : 0;
  DDP_RETURN_IF_ERROR(query.Finish());
  if ((!ours && !empty) || version < 0)
    return BadInput(path_, " is another program's database. Choose another --state.");
  if (version > std::ssize(migrations))
    return BadInput(path_, " has schema ", version, ", from a later ddpctl. Upgrade this one.");
  if (empty) DDP_RETURN_IF_ERROR(Execute("PRAGMA auto_vacuum = INCREMENTAL"));
  DDP_RETURN_IF_ERROR(
      Execute("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; BEGIN EXCLUSIVE"));
  for (const char* migration : migrations.subspan(version)) DDP_RETURN_IF_ERROR(Execute(migration));
  return Execute(absl::StrCat("PRAGMA application_id = ", application_id,
                              "; PRAGMA user_version = ", migrations.size(), "; COMMIT"));
}

absl::Status Database::Execute(const std::string& sql) const {
  return sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr) == SQLITE_OK
             ? absl::OkStatus()
             : Error();
}

absl::Status Database::CopyTo(const std::string& path, std::mutex& mutex,
                              const std::function<bool()>& goes_on) const {
  constexpr int kPagesAtOnce = 256;
  Database copy;
  copy.path_ = path;
  sqlite3* connection = nullptr;
  sqlite3_open(path.c_str(), &connection);
  copy.connection_.reset(connection, sqlite3_close);
  DDP_RETURN_IF_ERROR(
      copy.Execute("PRAGMA synchronous = OFF"));  // It is only on its way elsewhere.
  std::unique_lock lock(mutex);
  sqlite3_backup* backup = sqlite3_backup_init(connection, "main", connection_.get(), "main");
  if (backup == nullptr) return copy.Error();
  int result = SQLITE_OK;
  for (bool wanted = true;
       wanted && (result = sqlite3_backup_step(backup, kPagesAtOnce)) == SQLITE_OK; lock.lock()) {
    lock.unlock();
    wanted = goes_on();
    std::this_thread::yield();
  }
  sqlite3_backup_finish(backup);
  return result == SQLITE_DONE ? absl::OkStatus()
         : result == SQLITE_OK ? absl::CancelledError()
                               : copy.Error();
}

absl::Status Database::Error() const {
  if (sqlite3_errcode(connection_.get()) == SQLITE_BUSY)
    return BadInput("another coordinator is using ", path_,
                    ". Stop it, or choose another --state.");
  return absl::InternalError(absl::StrCat("cannot use ", path_, ": ",
                                          sqlite3_errmsg(connection_.get()),
                                          ". Check the disk, or choose another --state."));
}

Statement::Statement(const Database& database, const char* sql)
    : database_(database),
      result_(sqlite3_prepare_v2(database.connection_.get(), sql, -1, &statement_, nullptr)) {}

Statement::~Statement() { sqlite3_finalize(statement_); }

Statement& Statement::Text(const std::string& text) {
  sqlite3_bind_text64(statement_, ++bound_, text.data(), text.size(), nullptr, SQLITE_UTF8);
  return *this;
}

Statement& Statement::Blob(const std::string& bytes) {
  sqlite3_bind_blob64(statement_, ++bound_, bytes.data(), bytes.size(), nullptr);
  return *this;
}

Statement& Statement::Int(int64_t number) {
  sqlite3_bind_int64(statement_, ++bound_, number);
  return *this;
}

bool Statement::NextRow() {
  return (result_ == SQLITE_OK || result_ == SQLITE_ROW) &&
         (result_ = sqlite3_step(statement_)) == SQLITE_ROW;
}

int64_t Statement::IntAt(int column) const { return sqlite3_column_int64(statement_, column); }

std::string Statement::BytesAt(int column) const {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return {bytes, bytes + sqlite3_column_bytes(statement_, column)};
}

absl::Status Statement::Finish() {
  while (NextRow()) {
  }
  return result_ == SQLITE_DONE ? absl::OkStatus() : database_.Error();
}

}  // namespace ddp::coordinator
