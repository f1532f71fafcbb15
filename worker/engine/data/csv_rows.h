#pragma once

#include <string>
#include <vector>

#include "common/os/pages.h"

namespace ddp::engine {

// Splits a CSV file into cells, as spreadsheets write them.
class CsvRows {
 public:
  static constexpr size_t kMaxCells = 1 << 20;
  static constexpr size_t kLongestCell = 1 << 20;

  CsvRows(std::string path, Pages content);

  // The next row that is not blank, with its cells trimmed. False at the end.
  bool Next(std::vector<std::string>& cells);
  // "file.csv:12", for the row that Next gave.
  std::string place() const;
  char separator() const { return separator_; }

 private:
  void ReadCell(std::string& cell);

  std::string path_;
  Pages content_;
  absl::string_view rest_;
  char separator_ = ',';
  int64_t line_ = 1;
  int64_t row_line_ = 1;
};

}  // namespace ddp::engine
