#pragma once

#include <cfloat>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "common/job/object_path.h"

namespace ddp {

inline constexpr int64_t kMaxSteps = 1'000'000'000'000;
inline constexpr int64_t kMaxEpochs = 1'000'000'000;

// Keeps the first problem, so that checks read as a plain list.
class Checker {
 public:
  std::optional<JobProblem> problem() const { return problem_; }

  template <typename... Parts>
  void Require(bool holds, const std::string& key, const Parts&... complaint) {
    if (!holds && !problem_) problem_ = {key, absl::StrCat(key, " ", complaint...)};
  }

  void Between(const std::string& key, int64_t value, int64_t least, int64_t most) {
    Require(least <= value && value <= most, key, "is ", value, ". Use a number from ", least,
            " to ", WithCommas(most), ".");
  }

  void NotNegative(const std::string& key, double value) {
    Require(value >= 0 && value <= FLT_MAX, key, "is ", value, ". Use a finite number, 0 or more.");
  }

  void Share(const std::string& key, double value, double most = 1) {
    Require(value >= 0 && value <= most, key, "is ", value, ". Use a number from 0 to ", most, ".");
  }

  void Path(const std::string& key, const std::string& path, absl::string_view what) {
    Require(!path.empty(), key, "is missing. Give the path of ", what, ".");
    Require(path.size() <= kLongestPath && Printable(path) == path, key,
            "is too long or has control characters: ", Quoted(path),
            ". Put a path with backslashes in single quotes.");
    if (IsObjectPath(path) && key != "workdir" && key != "requirements") {
      const absl::Status parsed = ObjectPath::Parse(path).status();
      return Require(parsed.ok(), key, parsed.message());
    }
    Require(!absl::StrContains(path, "://") || path.starts_with('/'), key, "is ", Quoted(path),
            key == "workdir" || key == "requirements"
                ? ". Give a local path."
                : ". Give a local path, or one that begins with s3://. AWS_ENDPOINT_URL names "
                  "another store than Amazon's.");
    Require(path.starts_with('/'), key, "must be an absolute path, not ", Quoted(path), ".");
  }

  // The first choice is the default.
  void Choose(const std::string& key, std::string& value, const std::vector<std::string>& choices) {
    if (value.empty()) value = choices.front();
    for (const std::string& choice : choices) {
      if (FoldSpelling(choice) == FoldSpelling(value)) {
        value = choice;
        return;
      }
    }
    Require(false, key, "cannot be ", Quoted(value), ". ", Suggestion(value, choices));
  }

 private:
  static constexpr size_t kLongestPath = 4000;

  std::optional<JobProblem> problem_;
};

// The parts of CheckJob.
void CheckCommand(Checker& check, v1::JobSpec& spec);
void CheckWorldSize(Checker& check, v1::JobSpec& spec);
void CheckData(Checker& check, v1::DataSpec& data);
void CheckTraining(Checker& check, v1::JobSpec& spec);

}  // namespace ddp
