#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "common/base/status.h"

struct sqlite3;
struct sqlite3_stmt;

namespace ddp::coordinator {

// An SQLite file of ours, held by one process at a time. One thread at a time may use it.
class Database {
 public:
  // `migrations[i]` takes the schema from version i to i + 1. ":memory:" and "" keep nothing.
  static absl::StatusOr<Database> Open(const std::string& path, int application_id,
                                       std::span<const char* const> migrations);

  absl::Status Execute(const std::string& sql) const;
  // Writes a copy as of the call's end. It takes the database's `mutex` only briefly each time,
  // and stops if `goes_on` says so.
  absl::Status CopyTo(const std::string& path, std::mutex& mutex,
                      const std::function<bool()>& goes_on) const;
  const std::string& path() const { return path_; }

 private:
  friend class Statement;

  absl::Status Prepare(int application_id, std::span<const char* const> migrations) const;
  absl::Status Error() const;

  std::string path_;
  std::shared_ptr<sqlite3> connection_;
};

class Statement {
 public:
  Statement(const Database& database, const char* sql);
  Statement(const Statement&) = delete;
  ~Statement();

  // What is bound must outlive the statement.
  Statement& Text(const std::string& text);
  Statement& Blob(const std::string& bytes);
  Statement& Int(int64_t number);

  bool NextRow();
  int64_t IntAt(int column) const;
  std::string BytesAt(int column) const;

  // Runs it to its end, and says whether any part failed.
  absl::Status Finish();

 private:
  const Database& database_;
  sqlite3_stmt* statement_ = nullptr;
  int result_;
  int bound_ = 0;
};

}  // namespace ddp::coordinator
