#include "common/job/job_check.h"

#include <filesystem>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>

#include "common/base/range.h"
#include "common/base/text.h"
#include "common/job/checker.h"

namespace ddp {
namespace {

// Counts are summed as floats, which are exact up to here.
constexpr int64_t kLargestBatch = int64_t{1} << 24;

constexpr size_t kLongestName = 200;

void CheckBatches(Checker& check, const v1::JobSpec& spec) {
  check.Require(spec.has_global_batch(), "global_batch",
                "is missing. Give the samples a step, over all workers.");
  check.Between("global_batch", spec.global_batch(), 1, kLargestBatch);
  if (spec.has_micro_batch()) {
    check.Between("micro_batch", spec.micro_batch(), 1, kLargestBatch);
    if (check.problem()) return;
    check.Require(DivideUp(spec.global_batch(), spec.micro_batch()) <= kMaxMicroBatches,
                  "micro_batch", "cuts the batch into more than ", WithCommas(kMaxMicroBatches),
                  " pieces. Use at least ", DivideUp(spec.global_batch(), kMaxMicroBatches), ".");
  }
  check.Require(spec.has_epochs() || spec.has_steps(), "epochs",
                "is missing. Give either epochs or steps.");
  if (spec.has_epochs()) check.Between("epochs", spec.epochs(), 1, kMaxEpochs);
  if (spec.has_steps()) check.Between("steps", spec.steps(), 1, kMaxSteps);
}

void CheckWorkers(Checker& check, v1::WorkerRange& workers) {
  if (!workers.has_min()) workers.set_min(1);
  if (!workers.has_max()) workers.set_max(workers.min());
  check.Between("workers", workers.min(), 1, kMaxWorkers);
  check.Between("workers.max", workers.max(), workers.min(), kMaxWorkers);
}

void CheckFaultTolerance(Checker& check, v1::JobSpec& spec) {
  constexpr int kMany = 1'000'000;
  v1::CheckpointSpec& checkpoint = *spec.mutable_checkpoint();
  if (!checkpoint.has_every_seconds()) checkpoint.set_every_seconds(60);
  if (!checkpoint.has_keep()) checkpoint.set_keep(2);
  // A command's default depends on whether it turns out to be elastic.
  if (!spec.has_max_restarts() && spec.command().empty()) spec.set_max_restarts(kUsualRestarts);
  check.Between("checkpoint.every_steps", checkpoint.every_steps(), 0, kMaxSteps);
  check.NotNegative("checkpoint.every_seconds", checkpoint.every_seconds());
  check.Between("checkpoint.keep", checkpoint.keep(), 1, kMany);
  check.Between("max_restarts", spec.max_restarts(), 0, kMany);
  check.Require(
      !spec.has_stall_timeout() || (spec.stall_timeout() >= 1 && spec.stall_timeout() <= 1e9),
      "stall_timeout", "is ", spec.stall_timeout(), ". Give 1 second or more, or remove it.");
  check.Require(spec.verify() >= 0 && spec.verify() <= 1, "verify", "is ", spec.verify(),
                ". Use a share from 0 to 1, such as 0.01.");
  check.Require(spec.verify() == 0 || !spec.mix_fingerprints(), "verify",
                "needs workers that compute alike. Remove mix_fingerprints.");
}

void CheckStrategy(Checker& check, v1::JobSpec& spec) {
  check.Choose("strategy", *spec.mutable_strategy(),
               {"ddp", "parameter_server", "pipeline", "auto", "data_parallel", "model_parallel"});
  spec.set_strategy(WithoutStrategyAlias(spec.strategy()));
  check.Require(
      spec.stages().empty() || spec.strategy() == "model_parallel" || spec.strategy() == "auto",
      "stages", "is for strategy: model_parallel. Set that, or remove it.");
  for (const std::string& stage : spec.stages()) {
    check.Require(stage.find_first_not_of(' ') != std::string::npos && Printable(stage) == stage,
                  "stages", "holds ", Quoted(stage),
                  ". Give a number, or patterns such as [encoder, decoder].");
  }
  if (int64_t count = 0; spec.stages_size() == 1) {
    check.Require(absl::SimpleAtoi(spec.stages(0), &count), "stages", "has one entry, ",
                  Quoted(spec.stages(0)),
                  ". Give a number, or a list with an entry for each stage.");
    check.Between("stages", count, 1, kMaxWorkers);
  }
  check.Require(!spec.shard_optimizer() || spec.strategy() == "ddp", "shard_optimizer",
                "is for strategy: ddp. Remove one of the two.");
  check.Require(
      spec.verify() == 0 || HasWholeReplicas(spec), "verify",
      "needs workers that each hold all of the state. Use strategy: ddp, without shard_optimizer.");
  check.Require(spec.memory_limit().empty() || ParseBytes(spec.memory_limit()).value_or(0) >= 1000,
                "memory_limit", "is ", Quoted(spec.memory_limit()),
                ". Write a size with its unit, such as 20GB.");
}

void CheckModelJob(Checker& check, v1::JobSpec& spec) {
  check.Path("model", spec.model(), "an ONNX file, or a command");
  if (spec.name().empty()) spec.set_name(std::filesystem::path(spec.model()).stem());
  check.Require(spec.env().empty(), "env", "is for a job with a command. Remove it.");
  check.Require(spec.workdir().empty(), "workdir", "is for a job with a command. Remove it.");
  check.Require(spec.requirements().empty() && spec.requirements_lock().empty(), "requirements",
                "is for a job with a command. Remove it.");
  if (IsObjectPath(spec.init())) check.Path("init", spec.init(), "weights");
  check.Require(!spec.exact(), "exact", "is for a job with a command. A model's is always exact.");
  check.Require(!spec.has_world_size(), "world_size",
                "is for a job with a command. Set global_batch.");
  check.Require(spec.shard().empty(), "shard", "is for a job with a command. Set strategy.");

  CheckData(check, *spec.mutable_data());
  CheckTraining(check, spec);
  CheckBatches(check, spec);
  if (!spec.has_shuffle()) spec.set_shuffle(true);
  check.Choose("precision", *spec.mutable_precision(), {"fp32", "tf32", "bf16"});
  check.Choose("reduction", *spec.mutable_reduction(), {"exact", "fast"});
  CheckStrategy(check, spec);
}

}  // namespace

std::string FoldSpelling(const std::string& word) {
  std::string folded = absl::AsciiStrToLower(word);
  std::erase_if(folded, [](char c) { return c == '_' || c == '-' || c == ' '; });
  return folded;
}

std::string WithoutStrategyAlias(const std::string& strategy) {
  if (strategy == "parameter_server") return "data_parallel";
  return strategy == "pipeline" ? "model_parallel" : strategy;
}

std::optional<JobProblem> CheckJob(v1::JobSpec& spec) {
  Checker check;
  spec.command().empty() ? CheckModelJob(check, spec) : CheckCommand(check, spec);
  check.Require(spec.name().size() <= kLongestName && Printable(spec.name()) == spec.name(), "name",
                "must be one line of at most ", kLongestName, " bytes of printable UTF-8, not ",
                Quoted(spec.name()), ".");
  CheckWorkers(check, *spec.mutable_workers());
  if (!spec.command().empty()) CheckWorldSize(check, spec);
  check.Choose("device", *spec.mutable_device(), {"auto", "cpu", "cuda"});
  CheckFaultTolerance(check, spec);
  if (spec.command().empty() || !spec.output().empty())
    check.Path("output", spec.output(), "a folder for the results");
  return check.problem();
}

}  // namespace ddp
