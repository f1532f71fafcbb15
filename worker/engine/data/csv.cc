#include "worker/engine/data/csv.h"

#include <algorithm>
#include <cmath>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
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
  CsvReader(const std::string& path, Pages content, const Request& request)
      : path_(path), request_(request), rows_(path, std::move(content)) {}

  Source Run(bool with_labels) {
    ReadHeader(with_labels);
    Spill inputs;
    Spill labels;
    int64_t count = 0;
    std::vector<float> row;
    for (std::vector<std::string> cells; rows_.Next(cells);) {
      if (const std::string problem = ReadRow(cells, row); !problem.empty()) {
        NoteBadSample(request_, absl::StrCat(rows_.place(), ": ", problem), source_);
        continue;
      }
      inputs.Append(std::span(row).first(input_columns_.size()));
      labels.Append(std::span(row).subspan(input_columns_.size()));
      ++count;
    }
    Require(count > 0, path_, " has no sound row below its header. ", source_.first_skipped);
    source_.inputs = {
        Array::Within(path_, inputs.Finish(), 0, kFloatType, {count, std::ssize(input_columns_)})};
    if (label_columns_.empty()) return source_;
    source_.labels =
        Array::Within(path_, labels.Finish(), 0, kFloatType, {count, std::ssize(label_columns_)});
    if (!request_.schema) SortClasses(source_.labels->memory);
    return source_;
  }

 private:
  size_t Find(const std::string& name, absl::string_view why) const {
    const auto exact = columns_.find(name);
    if (exact != columns_.end()) return exact->second;
    const auto near = std::find_if(header_.begin(), header_.end(), [&](const std::string& other) {
      return FoldSpelling(other) == FoldSpelling(name);
    });
    Require(near != header_.end() || why.empty(), path_, " has no column ", Quoted(name),
            ", which ", why, ". ", Suggestion(name, header_));
    return near - header_.begin();
  }

  void ReadHeader(bool with_labels) {
    Require(rows_.Next(header_), path_, " is empty.");
    for (size_t i = 0; i < header_.size(); ++i) {
      Require(header_[i].empty() || columns_.emplace(header_[i], i).second, rows_.place(),
              ": the header has ", Quoted(header_[i]),
              " twice. The first line must name the columns.");
    }
    const v1::CsvOptions& options = request_.spec.csv();
    const bool needs_labels = with_labels && request_.labelled;
    std::vector<size_t> labels;
    for (const std::string& name : options.labels())
      labels.push_back(Find(name, needs_labels ? "data.csv.labels names" : ""));
    for (const char* usual : {"label", "labels", "target", "class", "y"}) {
      if (with_labels && labels.empty() && Find(usual, "") < header_.size())
        labels.push_back(Find(usual, ""));
    }
    Require(!needs_labels || !labels.empty(), rows_.place(),
            ": the header has no column label, target, class or y. ",
            "Name the one to predict in data.csv.labels; the first line must name the columns.");
    if (needs_labels) label_columns_ = labels;

    if (request_.schema && !request_.schema->columns.empty()) {
      for (const std::string& name : request_.schema->columns)
        input_columns_.push_back(Find(name, "the training data has"));
    } else {
      for (const std::string& name : options.ignore())
        labels.push_back(Find(name, "data.csv.ignore names"));
      for (size_t i = 0; i < header_.size(); ++i) {
        // A column without a name is the index that pandas writes.
        if (!header_[i].empty() && std::count(labels.begin(), labels.end(), i) == 0)
          input_columns_.push_back(i);
      }
    }
    Require(!input_columns_.empty(), rows_.place(),
            ": no column is left as an input. Separate them with commas.");
    for (const size_t column : input_columns_) source_.schema.columns.push_back(header_[column]);
    if (!request_.schema) return;
    named_ = !request_.schema->classes.empty();
    for (const std::string& name : request_.schema->classes)
      classes_.emplace(name, classes_.size());
  }

  bool Parse(std::string& cell, float& value) const {
    // Where the comma is the decimal mark, spreadsheets separate with semicolons.
    if (rows_.separator() == ';' && !absl::StrContains(cell, ".")) {
      std::string decimal = cell;
      std::replace(decimal.begin(), decimal.end(), ',', '.');
      if (absl::SimpleAtof(decimal, &value)) return std::isfinite(value);
    }
    if (absl::SimpleAtof(cell, &value)) return std::isfinite(value);
    value = absl::EqualsIgnoreCase(cell, "true") ? 1 : 0;
    return value == 1 || absl::EqualsIgnoreCase(cell, "false");
  }

  // Returns what is wrong with it, if anything.
  std::string ReadRow(std::vector<std::string>& cells, std::vector<float>& row) {
    while (cells.size() > header_.size() && cells.back().empty()) cells.pop_back();
    while (cells.size() < header_.size() && header_[cells.size()].empty()) cells.emplace_back();
    if (cells.size() != header_.size())
      return absl::StrCat("the row has ", Count(std::ssize(cells), "cell"), ", and the header ",
                          header_.size());
    row.clear();
    const auto complaint = [&](size_t column, const char* expected) {
      return absl::StrCat("the column ", Quoted(header_[column]), " holds ", Quoted(cells[column]),
                          ", which is ", expected);
    };
    for (const size_t column : input_columns_) {
      if (!Parse(cells[column], row.emplace_back()))
        return complaint(column, "no finite number (data.csv.ignore leaves a column out)");
    }
    for (const size_t column : label_columns_) {
      std::string& cell = cells[column];
      if (cell.empty()) return complaint(column, "no label");
      const bool numeric = Parse(cell, row.emplace_back());
      // The first row decides, so that a typo among numbers does not become a class.
      if (!named_) named_ = !numeric && request_.has_classes && label_columns_.size() == 1;
      if (!*named_ && !numeric) return complaint(column, "no finite number");
      if (!*named_) continue;
      if (request_.schema && !classes_.contains(cell))
        return complaint(column, "no class of the training data");
      row.back() = static_cast<float>(classes_.try_emplace(cell, classes_.size()).first->second);
      if (classes_.size() > kMaxClasses)
        Refuse(rows_.place(), ": there are more than ", WithCommas(kMaxClasses),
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

  const std::string& path_;
  const Request& request_;
  CsvRows rows_;
  std::vector<std::string> header_;
  std::map<std::string, size_t> columns_;
  std::vector<size_t> input_columns_;
  std::vector<size_t> label_columns_;
  std::optional<bool> named_;
  std::map<std::string, size_t> classes_;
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

Source ReadCsv(const std::string& path, Pages content, const Request& request, bool with_labels) {
  return CsvReader(path, std::move(content), request).Run(with_labels);
}

}  // namespace ddp::engine
