#include "worker/engine/data/csv.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "ddp/v1/job_spec.pb.h"
#include "worker/engine/data/csv_rows.h"
#include "worker/engine/data/spill.h"

namespace ddp::engine {
namespace {

constexpr size_t kMaxClasses = 100'000;

class CsvReader {
 public:
  CsvReader(const Request& request, bool with_labels)
      : request_(request), with_labels_(with_labels) {
    if (!request.schema) return;
    source_.schema.columns = request.schema->columns;
    named_ = !request.schema->classes.empty();
    for (const std::string& name : request.schema->classes)
      classes_.emplace(Printable(name), classes_.size());
  }

  void Read(const std::string& path, Pages content) {
    path_ = path;
    rows_.emplace(path, std::move(content));
    marks_ = {};
    ReadHeader();
    for (std::vector<std::string> cells; rows_->Next(cells);) {
      if (const std::string problem = ReadRow(cells); !problem.empty()) {
        NoteBadSample(request_, absl::StrCat(rows_->place(), ": ", problem), source_);
        continue;
      }
      request_.takes_integers ? inputs_.Append(std::span(integers_))
                              : inputs_.Append(std::span(row_).first(input_columns_.size()));
      labels_.Append(std::span(row_).last(label_columns_.size()));
      ++count_;
    }
  }

  Source Finish(const std::string& name) {
    Require(count_ > 0, name, " has no sound row below its header. ", source_.first_skipped);
    const ElementType type = request_.takes_integers ? ElementType{'i', 8} : kFloatType;
    source_.inputs = {
        Array::Within(name, inputs_.Finish(), 0, type, {count_, std::ssize(input_columns_)})};
    if (label_columns_.empty()) return source_;
    source_.labels =
        Array::Within(name, labels_.Finish(), 0, kFloatType, {count_, std::ssize(label_columns_)});
    if (!request_.schema) SortClasses(source_.labels->memory);
    return source_;
  }

 private:
  // Where a file first has a number with this decimal mark, and one that may count thousands.
  struct MarkUse {
    std::string any;
    std::string doubtful;
  };

  size_t Find(const std::string& name, absl::string_view why) const {
    const auto exact = columns_.find(Printable(name));
    if (exact != columns_.end()) return exact->second;
    const auto near = std::find_if(header_.begin(), header_.end(), [&](const std::string& other) {
      return FoldSpelling(other) == FoldSpelling(name);
    });
    if (near == header_.end() && !why.empty())
      Refuse(path_, " has no column ", Quoted(name), ", which ", why, ". Its columns are ",
             Listed(header_), ".");
    return near - header_.begin();
  }

  void ReadHeader() {
    columns_.clear();
    Require(rows_->Next(header_), path_, " is empty.");
    for (size_t i = 0; i < header_.size(); ++i) {
      Require(header_[i].empty() || columns_.emplace(Printable(header_[i]), i).second,
              rows_->place(), ": the header has ", Quoted(header_[i]),
              " twice. The first line must name the columns.");
    }
    const v1::CsvOptions& options = request_.spec.csv();
    const bool needs_labels = with_labels_ && request_.labelled;
    std::vector<size_t> labels;
    for (const std::string& name : options.labels())
      labels.push_back(Find(name, needs_labels ? "data.csv.labels names" : ""));
    for (const char* usual : {"label", "labels", "target", "class", "y"}) {
      if (with_labels_ && labels.empty() && Find(usual, "") < header_.size())
        labels.push_back(Find(usual, ""));
    }
    Require(!needs_labels || !labels.empty(), rows_->place(),
            ": the header has no column label, target, class or y. Its columns are ",
            Listed(header_),
            ". Name the one to predict in data.csv.labels; the first line must name the columns.");
    if (needs_labels) label_columns_ = labels;

    input_columns_.clear();
    if (!source_.schema.columns.empty()) {
      for (const std::string& name : source_.schema.columns)
        input_columns_.push_back(
            Find(name, request_.schema ? "the training data has" : "the first file has"));
    } else {
      for (const std::string& name : options.ignore())
        labels.push_back(Find(name, "data.csv.ignore names"));
      for (size_t i = 0; i < header_.size(); ++i) {
        // A column without a name is the index that pandas writes.
        if (!header_[i].empty() && std::count(labels.begin(), labels.end(), i) == 0)
          input_columns_.push_back(i);
      }
    }
    Require(!input_columns_.empty(), rows_->place(),
            ": no column is left as an input. Separate them with commas.");
    if (!source_.schema.columns.empty()) return;
    for (const size_t column : input_columns_) source_.schema.columns.push_back(header_[column]);
  }

  // "3.250" is a little over 3 or a few thousand, and "3,250" likewise.
  void NoteMark(const std::string& cell, bool comma) {
    const size_t at = cell.find(comma ? ',' : '.');
    if (at == std::string::npos) return;
    const absl::string_view whole = absl::StripPrefix(absl::string_view(cell).substr(0, at), "-");
    const bool doubtful =
        cell.size() == at + 4 && !whole.empty() && whole.size() <= 3 && whole[0] != '0';
    MarkUse& use = marks_[comma ? 1 : 0];
    if (!use.any.empty() && (!doubtful || !use.doubtful.empty())) return;
    const std::string found = absl::StrCat(Quoted(cell), " at ", rows_->place());
    if (use.any.empty()) use.any = found;
    if (doubtful) use.doubtful = found;
    for (const int i : {0, 1}) {
      Require(marks_[i].doubtful.empty() || marks_[1 - i].any.empty(), "the cell ",
              marks_[i].doubtful, " may count thousands, since ", marks_[1 - i].any,
              " has the other decimal mark. Save the file without thousands separators.");
    }
  }

  template <typename Number>
  bool Parse(const std::string& cell, Number& value) {
    const auto read = [&](absl::string_view text) {
      if constexpr (std::is_same_v<Number, float>) {
        return absl::SimpleAtof(text, &value);
      } else {
        return absl::SimpleAtod(text, &value);
      }
    };
    // Where the comma is the decimal mark, spreadsheets separate with semicolons.
    if (rows_->separator() == ';') {
      const bool comma = !absl::StrContains(cell, ".");
      if (read(comma ? absl::StrReplaceAll(cell, {{",", "."}}) : cell))
        return NoteMark(cell, comma), std::isfinite(value);
    }
    if (read(cell)) return std::isfinite(value);
    value = absl::EqualsIgnoreCase(cell, "true") ? 1 : 0;
    return value == 1 || absl::EqualsIgnoreCase(cell, "false");
  }

  bool ParseInteger(const std::string& cell, int64_t& value) {
    if (absl::SimpleAtoi(cell, &value)) return true;
    double number = 0;
    if (!Parse(cell, number) || number != std::floor(number) || std::abs(number) > 0x1p53)
      return false;
    value = static_cast<int64_t>(number);
    return true;
  }

  // Returns what is wrong with it, if anything.
  std::string ReadRow(std::vector<std::string>& cells) {
    while (cells.size() > header_.size() && cells.back().empty()) cells.pop_back();
    while (cells.size() < header_.size() && header_[cells.size()].empty()) cells.emplace_back();
    if (cells.size() != header_.size())
      return absl::StrCat("the row has ", Count(std::ssize(cells), "cell"), ", and the header ",
                          header_.size());
    row_.clear();
    integers_.clear();
    const auto complaint = [&](size_t column, const char* expected) {
      return absl::StrCat("the column ", Quoted(header_[column]), " holds ", Quoted(cells[column]),
                          ", which is ", expected);
    };
    for (const size_t column : input_columns_) {
      if (request_.takes_integers && !ParseInteger(cells[column], integers_.emplace_back()))
        return complaint(column, "no integer, which the model takes");
      if (!request_.takes_integers && !Parse(cells[column], row_.emplace_back()))
        return complaint(column,
                         "no finite number (data.csv.ignore leaves a column out, and "
                         "ddpctl.prepare takes tokenised text)");
    }
    for (const size_t column : label_columns_) {
      std::string& cell = cells[column];
      if (cell.empty()) return complaint(column, "no label");
      const bool numeric = Parse(cell, row_.emplace_back());
      // The first row decides, so that a typo among numbers does not become a class.
      if (!named_) named_ = !numeric && request_.has_classes && label_columns_.size() == 1;
      if (!*named_ && !numeric) return complaint(column, "no finite number");
      if (!*named_) continue;
      if (request_.schema && !classes_.contains(cell = Printable(cell)))
        return complaint(column, "no class of the training data: ") +
               Listed(request_.schema->classes);
      row_.back() = static_cast<float>(classes_.try_emplace(cell, classes_.size()).first->second);
      if (classes_.size() > kMaxClasses)
        Refuse(rows_->place(), ": there are more than ", WithCommas(kMaxClasses),
               " classes. Check data.csv.labels.");
    }
    return "";
  }

  // From the order of appearance to that of the names.
  void SortClasses(const Pages& labels) {
    std::vector<float> sorted(classes_.size());
    for (const auto& [name, number] : classes_) {
      sorted[number] = static_cast<float>(source_.schema.classes.size());
      source_.schema.classes.push_back(name);
    }
    for (size_t i = 0; !sorted.empty() && i < labels.bytes().size() / sizeof(float); ++i)
      labels.as<float>()[i] = sorted[static_cast<size_t>(labels.as<float>()[i])];
  }

  const Request& request_;
  const bool with_labels_;
  std::string path_;
  std::optional<CsvRows> rows_;
  std::array<MarkUse, 2> marks_;  // The point's, and the comma's.
  std::vector<std::string> header_;
  std::map<std::string, size_t> columns_;
  std::vector<size_t> input_columns_;
  std::vector<size_t> label_columns_;
  std::optional<bool> named_;
  std::map<std::string, size_t> classes_;
  std::vector<float> row_;
  Shape integers_;
  Spill inputs_;
  Spill labels_;
  int64_t count_ = 0;
  Source source_;
};

}  // namespace

bool IsCsv(const std::string& path, absl::string_view content) {
  const std::string lower = absl::AsciiStrToLower(path);
  const absl::string_view name = absl::StripSuffix(lower, ".gz");
  if (absl::StartsWith(content, "PK\x03\x04")) return false;
  if (absl::EndsWith(name, ".csv") || absl::EndsWith(name, ".tsv") || absl::EndsWith(name, ".txt"))
    return true;
  const absl::string_view line =
      content.substr(0, std::min<size_t>(content.find_first_of("\r\n"), 4096));
  return line.find_first_of(",;\t") != absl::string_view::npos &&
         std::all_of(line.begin(), line.end(), [](char c) { return c == '\t' || (c & 0xe0) != 0; });
}

Source ReadCsv(const std::vector<std::string>& paths, Pages first, const Request& request,
               bool with_labels) {
  CsvReader reader(request, with_labels);
  reader.Read(paths[0], std::move(first));
  for (const std::string& path : std::span(paths).subspan(1)) reader.Read(path, MapContent(path));
  return reader.Finish(paths.size() == 1 ? paths[0]
                                         : absl::StrCat(paths[0], " and ",
                                                        Count(std::ssize(paths) - 1, "more file")));
}

}  // namespace ddp::engine
