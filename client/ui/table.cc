#include "client/ui/table.h"

#include <algorithm>

#include <absl/strings/str_join.h>

namespace ddp {
namespace {

size_t Width(const std::string& text) {
  return std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

std::string FormatTable(std::vector<Row> rows) {
  std::vector<size_t> widths(rows[0].size());
  for (Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = row[i].empty() ? "-" : Printable(row[i]);
      widths[i] = std::max(widths[i], Width(row[i]));
    }
  }
  std::string text;
  for (Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) row[i].append(widths[i] - Width(row[i]), ' ');
    absl::StrAppend(&text, absl::StrJoin(row, "  "), "\n");
  }
  return text;
}

}  // namespace ddp
