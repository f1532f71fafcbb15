#include "worker/engine/data/csv_rows.h"

#include <iconv.h>

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include "common/base/text.h"
#include "worker/engine/data/spill.h"

namespace ddp::engine {
namespace {

Pages FromUtf16(const std::string& path, absl::string_view text) {
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  Require(reinterpret_cast<intptr_t>(converter) != -1, path, " is UTF-16. Save it as UTF-8.");
  const std::unique_ptr<void, decltype(&iconv_close)> closer(converter, iconv_close);
  Spill spill;
  char* in = const_cast<char*>(text.data());
  for (size_t left = text.size(); left > 0;) {
    char block[1 << 14];
    char* out = block;
    size_t room = sizeof block;
    const bool stuck = iconv(converter, &in, &left, &out, &room) == SIZE_MAX && errno != E2BIG;
    Require(!stuck, path, " is not valid UTF-16. Save it as UTF-8.");
    spill.Append({block, sizeof block - room});
  }
  return spill.Finish();
}

// The one that the first line has most of, outside quotes.
char GuessSeparator(absl::string_view text) {
  constexpr absl::string_view kChoices = ",;\t|";
  int64_t counts[kChoices.size()] = {};
  bool quoted = false;
  for (const char c : absl::StripLeadingAsciiWhitespace(text)) {
    quoted ^= c == '"';
    if (!quoted && (c == '\n' || c == '\r')) break;
    if (!quoted && kChoices.find(c) < kChoices.size()) ++counts[kChoices.find(c)];
  }
  return kChoices[std::max_element(std::begin(counts), std::end(counts)) - counts];
}

void Trim(std::string& cell) {
  absl::string_view text = absl::StripAsciiWhitespace(cell);
  while (absl::ConsumePrefix(&text, "\xc2\xa0") || absl::ConsumeSuffix(&text, "\xc2\xa0")) continue;
  if (text.size() != cell.size()) cell = std::string(text);
}

}  // namespace

CsvRows::CsvRows(std::string path, Pages content)
    : path_(std::move(path)), content_(std::move(content)) {
  if (absl::StartsWith(content_.text(), "\xff\xfe") ||
      absl::StartsWith(content_.text(), "\xfe\xff"))
    content_ = FromUtf16(path_, content_.text());
  rest_ = absl::StripSuffix(absl::StripPrefix(content_.text(), "\xef\xbb\xbf"), "\x1a");
  if (rest_.size() > 4 && absl::StartsWithIgnoreCase(rest_, "sep=")) {  // Excel's hint.
    separator_ = rest_[4];
    rest_.remove_prefix(5);
  } else {
    separator_ = GuessSeparator(rest_);
  }
}

std::string CsvRows::place() const { return absl::StrCat(path_, ":", row_line_); }

void CsvRows::ReadCell(std::string& cell) {
  cell.clear();
  while (absl::ConsumePrefix(&rest_, " ")) continue;
  for (bool quoted = absl::ConsumePrefix(&rest_, "\""); quoted && cell.size() <= kLongestCell;) {
    const size_t end = rest_.find('"');
    if (end > kLongestCell) Refuse(place(), ": a quote is never closed. Close it.");
    line_ += std::count(rest_.begin(), rest_.begin() + end, '\n');
    cell.append(rest_.data(), end);
    rest_.remove_prefix(end + 1);
    quoted = absl::ConsumePrefix(&rest_, "\"");
    if (quoted) cell += '"';
  }
  const size_t end =
      std::find_if(rest_.begin(), rest_.end(),
                   [&](char c) { return c == separator_ || c == '\n' || c == '\r'; }) -
      rest_.begin();
  if (cell.size() + end > kLongestCell)
    Refuse(place(), ": a cell is longer than 1 MiB. Is this a CSV file?");
  cell.append(rest_.data(), end);
  rest_.remove_prefix(end);
  Trim(cell);
}

bool CsvRows::Next(std::vector<std::string>& cells) {
  while (!rest_.empty()) {
    row_line_ = line_++;
    size_t count = 0;
    do {
      if (count == kMaxCells)
        Refuse(place(), ": a row has more than ", WithCommas(kMaxCells), " cells.");
      if (count == cells.size()) cells.emplace_back();
      ReadCell(cells[count++]);
    } while (absl::ConsumePrefix(&rest_, {&separator_, 1}));
    cells.resize(count);
    // A Windows file that was written in text mode twice ends its lines in CR CR LF.
    if (!absl::ConsumePrefix(&rest_, "\r\r\n")) {
      absl::ConsumePrefix(&rest_, "\r");
      absl::ConsumePrefix(&rest_, "\n");
    }
    if (std::any_of(cells.begin(), cells.end(),
                    [](const std::string& cell) { return !cell.empty(); }))
      return true;
  }
  return false;
}

}  // namespace ddp::engine
