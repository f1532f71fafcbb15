#include "common/job_check.h"

#include <cfloat>
#include <cmath>
#include <filesystem>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>

#include "common/range.h"
#include "common/text.h"

namespace ddp {
namespace {

// Counts are summed as floats, which are exact up to here.
constexpr int64_t kLargestBatch = int64_t{1} << 24;
constexpr int64_t kMostEpochs = 1'000'000'000;
constexpr int64_t kMostSteps = 1'000'000'000'000;
constexpr int kMostChannels = 4096;
constexpr size_t kLongestName = 200;
constexpr size_t kLongestPath = 4000;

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

  void Path(const std::string& key, const std::string& path, absl::string_view what) {
    Require(!path.empty(), key, "is missing. Give the path of ", what, ".");
    Require(path.size() <= kLongestPath && Printable(path) == path, key,
            "is too long or has control characters: ", Quoted(path),
            ". Put a path with backslashes in single quotes.");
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
  std::optional<JobProblem> problem_;
};

void CheckFiles(Checker& check, const std::string& key, const v1::DataFiles& files) {
  check.Path(key + ".inputs", files.inputs(), "an IDX file of samples");
  check.Path(key + ".labels", files.labels(), "an IDX file of labels");
}

void CheckData(Checker& check, const v1::DataSpec& data) {
  CheckFiles(check, "data.train", data.train());
  if (data.has_test()) CheckFiles(check, "data.test", data.test());
  const v1::Normalization& normalize = data.normalize();
  check.Require(std::max(normalize.mean_size(), normalize.std_size()) <= kMostChannels,
                "data.normalize", "has more than ", kMostChannels, " values. Give one a channel.");
  for (const double mean : normalize.mean()) {
    check.Require(std::abs(mean) <= FLT_MAX, "data.normalize.mean", "holds ", mean,
                  ". Use finite numbers.");
  }
  for (const double deviation : normalize.std()) {
    check.Require(deviation >= FLT_MIN && deviation <= FLT_MAX, "data.normalize.std", "holds ",
                  deviation, ". Use finite numbers above 0.");
  }
}

void CheckOptimizer(Checker& check, v1::OptimizerSpec& optimizer) {
  check.Choose("optimizer.type", *optimizer.mutable_type(), {"sgd"});
  if (!optimizer.has_lr()) optimizer.set_lr(1e-3);
  check.NotNegative("optimizer.lr", optimizer.lr());
  check.NotNegative("optimizer.momentum", optimizer.momentum());
  check.NotNegative("optimizer.weight_decay", optimizer.weight_decay());
  check.Require(!optimizer.nesterov() || optimizer.momentum() > 0, "optimizer.nesterov",
                "needs momentum. Set optimizer.momentum above 0.");
}

void CheckBatches(Checker& check, const v1::JobSpec& spec) {
  check.Require(spec.has_global_batch(), "global_batch",
                "is missing. Give the samples a step, over all workers.");
  check.Between("global_batch", spec.global_batch(), 1, kLargestBatch);
  if (spec.has_micro_batch()) {
    check.Between("micro_batch", spec.micro_batch(), 1, kLargestBatch);
    if (check.problem()) return;
    check.Require(DivideUp(spec.global_batch(), spec.micro_batch()) <= kMostMicroBatches,
                  "micro_batch", "cuts the batch into more than ", WithCommas(kMostMicroBatches),
                  " pieces. Use at least ", DivideUp(spec.global_batch(), kMostMicroBatches), ".");
  }
  check.Require(spec.has_epochs() || spec.has_steps(), "epochs",
                "is missing. Give either epochs or steps.");
  if (spec.has_epochs()) check.Between("epochs", spec.epochs(), 1, kMostEpochs);
  if (spec.has_steps()) check.Between("steps", spec.steps(), 1, kMostSteps);
}

void CheckWorkers(Checker& check, v1::WorkerRange& workers) {
  if (!workers.has_min()) workers.set_min(1);
  if (!workers.has_max()) workers.set_max(workers.min());
  check.Between("workers", workers.min(), 1, kMostWorkers);
  check.Between("workers.max", workers.max(), workers.min(), kMostWorkers);
}

void CheckFaultTolerance(Checker& check, v1::JobSpec& spec) {
  constexpr int kMany = 1'000'000;
  v1::CheckpointSpec& checkpoint = *spec.mutable_checkpoint();
  if (!checkpoint.has_every_seconds()) checkpoint.set_every_seconds(60);
  if (!checkpoint.has_keep()) checkpoint.set_keep(2);
  if (!spec.has_max_restarts()) spec.set_max_restarts(3);
  check.Between("checkpoint.every_steps", checkpoint.every_steps(), 0, kMostSteps);
  check.NotNegative("checkpoint.every_seconds", checkpoint.every_seconds());
  check.Between("checkpoint.keep", checkpoint.keep(), 1, kMany);
  check.Between("max_restarts", spec.max_restarts(), 0, kMany);
  check.Require(spec.verify() >= 0 && spec.verify() <= 1, "verify", "is ", spec.verify(),
                ". Use a share from 0 to 1, such as 0.01.");
  check.Require(spec.verify() == 0 || !spec.mix_fingerprints(), "verify",
                "needs workers that compute alike. Remove mix_fingerprints.");
}

}  // namespace

std::string FoldSpelling(const std::string& word) {
  std::string folded = absl::AsciiStrToLower(word);
  std::erase_if(folded, [](char c) { return c == '_' || c == '-' || c == ' '; });
  return folded;
}

std::optional<JobProblem> CheckJob(v1::JobSpec& spec) {
  Checker check;
  check.Path("model", spec.model(), "an ONNX file");
  if (spec.name().empty()) spec.set_name(std::filesystem::path(spec.model()).stem());
  check.Require(spec.name().size() <= kLongestName && Printable(spec.name()) == spec.name(), "name",
                "must be one line of at most ", kLongestName, " bytes of printable UTF-8, not ",
                Quoted(spec.name()), ".");
  CheckData(check, spec.data());
  check.Choose("loss", *spec.mutable_loss(), {"cross_entropy"});
  CheckOptimizer(check, *spec.mutable_optimizer());
  CheckBatches(check, spec);
  if (!spec.has_shuffle()) spec.set_shuffle(true);
  CheckWorkers(check, *spec.mutable_workers());
  check.Choose("device", *spec.mutable_device(), {"auto", "cpu", "cuda"});
  check.Choose("precision", *spec.mutable_precision(), {"fp32", "tf32", "bf16"});
  check.Choose("reduction", *spec.mutable_reduction(), {"exact", "fast"});
  CheckFaultTolerance(check, spec);
  check.Path("output", spec.output(), "a folder for the results");
  return check.problem();
}

}  // namespace ddp
