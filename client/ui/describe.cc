#include "client/ui/describe.h"

#include <algorithm>
#include <map>
#include <vector>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/time/time.h>

#include "client/ui/table.h"
#include "common/base/text.h"
#include "common/job/evaluation_text.h"
#include "common/job/job_check.h"
#include "common/job/job_output.h"
#include "common/job/schedule.h"

namespace ddp {
namespace {

std::string Rate(double samples_per_second) {
  return WithCommas(std::llround(samples_per_second)) + " samples/s";
}

std::string StepOf(const v1::Job& job) {
  const int64_t total = job.plan().total_steps();
  return absl::StrCat(job.progress().step(), total > 0 ? absl::StrCat("/", total) : "");
}

std::string DescribeShares(const BatchSplit& split, int workers, const char* noun) {
  const int64_t pieces = split.micro_batches();
  const int64_t rest = split.samples % split.micro_batch;
  if (rest == 0 && pieces % workers == 0) {
    return absl::StrCat(Count(workers, noun), " × ", Count(pieces / workers, "micro-batch"), " × ",
                        split.micro_batch);
  }
  std::string text = absl::StrCat(Count(split.samples / split.micro_batch, "micro-batch"), " × ",
                                  split.micro_batch);
  if (rest > 0) absl::StrAppend(&text, " + 1 × ", rest);
  absl::StrAppend(&text, ", on ", Count(workers, noun));
  if (pieces < workers)
    return absl::StrCat(text, " (", workers - pieces,
                        " with none: a smaller micro_batch would use them)");
  if (workers == 1) return text;
  return absl::StrCat(text, pieces % workers == 0 ? " (" : " (up to ", DivideUp(pieces, workers),
                      " each)");
}

std::string DescribeDevices(const v1::Job& job) {
  std::map<std::string, int> counts;
  for (const v1::Member& member : job.members()) ++counts[member.device()];
  const auto format = [](std::string* out, const auto& entry) {
    absl::StrAppend(out, entry.second, " × ", entry.first);
  };
  const v1::JobSpec& spec = job.spec();
  const bool is_script = !spec.command().empty();
  std::string text =
      Line("device: ", absl::StrJoin(counts, ", ", format),
           job.plan().precision() == "fp32" || is_script ? "" : ", " + job.plan().precision(),
           job.members_size() > 1 ? "; gradients travel over " + job.plan().transport() : "");
  if (spec.device() == "auto" && job.members_size() > 0 && !job.members(0).why_cpu().empty()) {
    text += Line("no GPU: ", job.members(0).why_cpu());
  }
  if (job.plan().precision() != spec.precision())
    text += Line("the CPU computes in fp32, not ", spec.precision());
  if (!job.exact()) {
    text += Line(
        "not exact: ",
        spec.reduction() == "fast" ? "reduction is fast"
        : is_script ? "see the script's warnings, exact=, reduction= and its history's fingerprints"
        : job.plan().mixed_history()
            ? "its history is mixed, as earlier steps ran on another fingerprint"
            : "the workers' fingerprints differ");
  }
  return text;
}

std::string DescribeStrategy(const v1::Job& job) {
  const v1::TrainingPlan& plan = job.plan();
  if (!plan.shard().empty())
    return Line("sharded: ", plan.shard() == "weights" ? "the weights, their gradients and " : "",
                "the optimizer's state");
  if (plan.strategy().empty() || HasWholeReplicas(job.spec())) return "";
  std::string text = "strategy: " + plan.strategy();
  if (!plan.stages().empty()) {
    absl::StrAppend(&text, ", in ", plan.stages_size(), " stages that begin at ",
                    absl::StrJoin(plan.stages(), ", "));
    if (const int idle = plan.workers() % plan.stages_size())
      absl::StrAppend(&text, "; ", Count(idle, "worker"), " left over");
  }
  if (!plan.strategy_reason().empty()) return Line(text, " (", plan.strategy_reason(), ")");
  return Line(text, plan.strategy() == "ddp" ? " (there is nothing to share out)" : "");
}

std::string DescribeTimes(const v1::RankTimes& times) {
  const double total = times.compute_seconds() + times.load_seconds() + times.wait_seconds();
  if (total == 0) return "";
  const std::string memory =
      times.planned_bytes() > 0 ? ", " + FormatBytes(times.planned_bytes()) : "";
  return memory +
         absl::StrFormat(", %s a step; %.0f%% computing, %.0f%% loading data, %.0f%% waiting",
                         Count(times.micro_batches(), "micro-batch"),
                         100 * times.compute_seconds() / total, 100 * times.load_seconds() / total,
                         100 * times.wait_seconds() / total);
}

std::string DescribeProfile(const v1::JobResult& result) {
  if (result.profile().empty()) return "";
  double total = 0;
  for (const v1::KernelTime& kernel : result.profile()) total += kernel.seconds();
  std::vector<Row> rows = {{"KERNEL", "CALLS", "SECONDS", "SHARE", "GFLOP/S"}};
  for (const v1::KernelTime& kernel : result.profile()) {
    rows.push_back(
        {kernel.name(), WithCommas(kernel.calls()), absl::StrFormat("%.3f", kernel.seconds()),
         absl::StrFormat("%.1f%%", 100 * kernel.seconds() / total),
         kernel.flops() > 0 ? absl::StrFormat("%.1f", kernel.flops() / kernel.seconds() / 1e9)
                            : ""});
  }
  return FormatTable(std::move(rows));
}

std::string DescribeHealth(const v1::GpuHealth& health) {
  Row parts;
  if (health.has_memory_used_bytes()) {
    parts.push_back(FormatBytes(health.memory_used_bytes()) + " of " +
                    FormatBytes(health.memory_total_bytes()));
  }
  if (health.has_utilization_percent())
    parts.push_back(absl::StrCat(health.utilization_percent(), "% busy"));
  if (health.has_temperature_celsius())
    parts.push_back(absl::StrCat(health.temperature_celsius(), "°C"));
  if (health.has_ecc_errors()) parts.push_back(Count(health.ecc_errors(), "ECC error"));
  if (!health.xid_errors().empty())
    parts.push_back("Xid " + absl::StrJoin(health.xid_errors(), " "));
  return absl::StrJoin(parts, ", ");
}

}  // namespace

std::string DescribeSplit(const v1::TrainingPlan& plan) {
  std::string text = absl::StrCat("global batch ", plan.global_batch(), " = ",
                                  DescribeShares({plan.global_batch(), plan.micro_batch()},
                                                 plan.workers() / std::max(plan.stages_size(), 1),
                                                 plan.stages().empty() ? "worker" : "pipeline"));
  if (plan.steps_per_epoch() == 0) return text;
  absl::StrAppend(&text, "; ", Count(plan.steps_per_epoch(), "step"), " an epoch");
  if (plan.last_batch() != plan.global_batch()) {
    absl::StrAppend(&text, plan.steps_per_epoch() > 1 ? ", the last with " : ", with only ",
                    Count(plan.last_batch(), "sample"));
  }
  return text;
}

std::string DescribePlan(const v1::Job& job) {
  const v1::TrainingPlan& plan = job.plan();
  std::string notes;
  for (const v1::Reschedule& change : plan.reschedules())
    notes +=
        Line("rescheduled after step ", change.step(), ": ", absl::StrJoin(change.changes(), "; "));
  for (const std::string& warning : plan.warnings()) notes += Line("warning: ", warning);
  const int64_t frozen = plan.frozen_parameters();
  return notes +
         Line(job.spec().name(), ": ", Count(plan.parameters(), "parameter"),
              frozen > 0 ? " (" + WithCommas(frozen) + " frozen), " : ", ",
              plan.train_samples() > 0 ? Count(plan.train_samples(), "training sample")
                                       : "a stream of samples",
              plan.total_steps() > 0 ? ", " + Count(plan.total_steps(), "step") : "") +
         Line(DescribeSplit(plan)) + DescribeStrategy(job) + DescribeDevices(job) +
         (plan.first_step() > 0 ? Line("continuing after step ", plan.first_step()) : "");
}

std::string ProgressLine(const v1::Job& job) {
  const v1::Progress& progress = job.progress();
  std::string own;
  for (const auto& [name, value] :
       std::map<std::string, double>(progress.metrics().begin(), progress.metrics().end()))
    absl::StrAppendFormat(&own, "  %s %.4g", Printable(name), value);
  const std::string left =
      job.plan().total_steps() > 0 ? "  " + FormatSeconds(progress.seconds_left()) + " left" : "";
  return absl::StrFormat("step %s  epoch %d  loss %.4f  %s%s%s", StepOf(job), progress.epoch(),
                         progress.loss(),
                         job.stall().empty() ? Rate(progress.samples_per_second()) : "stalled",
                         job.stall().empty() ? left : "", own);
}

std::string DescribeResult(const v1::Job& job) {
  if (!job.has_result()) return "";
  const v1::JobResult& result = job.result();
  std::string text = Line(
      "trained ", Count(result.steps(), "step"), " in ", FormatSeconds(result.train_seconds()),
      ", ", Rate(result.samples_per_second()), absl::StrFormat(", loss %.4f", result.train_loss()));
  if (result.has_validation() && result.validation().step() < result.steps()) {
    text += Line(result.stopped_early() ? "stopped early, and " : "", "kept the weights of step ",
                 result.validation().step());
  }
  if (result.has_validation())
    text += Line("validation ", DescribeEvaluation(result.validation(), job.spec()));
  if (result.has_test()) text += Line("test ", DescribeEvaluation(result.test(), job.spec()));
  if (!job.bottleneck().empty()) text += Line("bottleneck: ", job.bottleneck());
  if (job.spec().trace())
    text += Line("timeline: ", job.spec().output(), "/trace.json, for ui.perfetto.dev");
  text += DescribeProfile(result);
  text += Line("weights digest ", result.weights_digest());
  if (job.spec().output().empty()) return text;
  return text + Line("model: ", OutputOf(job), "/model.safetensors",
                     job.spec().command().empty() ? " (and model.onnx)" : "");
}

std::string DescribeMember(const v1::Member& member) {
  return Line("  rank ", member.rank(), ": ", member.worker(), " on ", member.host(),
              DescribeTimes(member.times()));
}

std::string DescribeJob(const v1::Job& job) {
  std::string text =
      Line("job ", job.id(), " (", job.spec().name(), "): ", v1::Job::State_Name(job.state()));
  if (!job.waiting_for().empty()) text += Line("waiting for ", job.waiting_for());
  if (job.has_staging()) text += Line(StagingLine(job.staging()));
  if (job.has_plan()) text += DescribePlan(job);
  for (const v1::Member& member : job.members()) text += DescribeMember(member);
  const bool succeeded = job.state() == v1::Job::succeeded;
  if (job.has_progress() && (!succeeded || !job.progress().metrics().empty()))
    text += Line(ProgressLine(job));
  if (succeeded) return text + DescribeResult(job);
  if (!job.stall().empty()) {
    text += Line(job.stall());
  } else if (job.has_seconds_since_progress()) {
    text += Line("last progress ", FormatSeconds(job.seconds_since_progress()), " ago");
  }
  if (!job.bottleneck().empty()) text += Line("bottleneck: ", job.bottleneck());
  if (!job.error().empty()) text += Line("error: ", job.error());
  return text;
}

std::string JobTable(const google::protobuf::RepeatedPtrField<v1::Job>& jobs) {
  if (jobs.empty()) return "no jobs\n";
  std::vector<Row> rows = {
      {"ID", "NAME", "STATE", "WORKERS", "STEP", "LOSS", "SAMPLES/S", "OWNER"}};
  for (const v1::Job& job : jobs) {
    Row& row = rows.emplace_back(Row{job.id(), job.spec().name(), v1::Job::State_Name(job.state()),
                                     absl::StrCat(job.members_size())});
    if (job.has_progress()) {
      row.push_back(StepOf(job));
      row.push_back(absl::StrFormat("%.4f", job.progress().loss()));
      row.push_back(WithCommas(std::llround(job.progress().samples_per_second())));
    }
    row.resize(rows[0].size());
    if (!job.stall().empty())
      row.rbegin()[1] = "stalled " + FormatSeconds(job.seconds_since_progress());
    row.back() = job.owner();
  }
  return FormatTable(std::move(rows));
}

std::string WorkerTable(const google::protobuf::RepeatedPtrField<v1::Worker>& workers) {
  if (workers.empty()) return "no workers; start one with ddp-worker\n";
  std::vector<Row> rows = {
      {"NAME", "STATE", "JOB", "HOST", "ADDRESS", "DEVICE", "BUILD", "FINGERPRINT", "GPU HEALTH"}};
  for (const v1::Worker& worker : workers) {
    rows.push_back({worker.name(), v1::Worker::State_Name(worker.state()), worker.job_id(),
                    worker.host(), worker.address(), worker.device().description(),
                    worker.build().empty() ? "older" : worker.build(),
                    worker.device().fingerprint(), DescribeHealth(worker.gpu_health())});
  }
  return FormatTable(std::move(rows));
}

std::string DescribeCluster(const v1::ClusterStatus& status) {
  std::map<std::string, int64_t> workers;
  for (const v1::Worker& worker : status.workers())
    ++workers[v1::Worker::State_Name(worker.state())];
  const auto tally = [](const std::map<std::string, int64_t>& counts) {
    const auto format = [](std::string* out, const auto& entry) {
      absl::StrAppend(out, entry.second, " ", entry.first);
    };
    return counts.empty() ? "none" : absl::StrJoin(counts, ", ", format);
  };
  google::protobuf::RepeatedPtrField<v1::Job> active;
  for (const v1::Job& job : status.jobs()) {
    if (!IsFinal(job.state())) *active.Add() = job;
  }
  return Line("coordinator ", status.version()) + Line("workers: ", tally(workers)) +
         Line("jobs: ", tally({status.job_counts().begin(), status.job_counts().end()})) +
         (active.empty() ? "" : "\n" + JobTable(active));
}

std::string StagingLine(const v1::Staging& staging) {
  return Printable(absl::StrCat("staging ", FormatBytes(staging.bytes()), " of ",
                                FormatBytes(staging.total_bytes()), " from ", staging.path()));
}

std::string DescribeStacks(const v1::GetStacksResponse& all) {
  std::string text = all.stacks().empty() ? "the job has no workers now\n" : "";
  for (const v1::Stack& stack : all.stacks()) {
    text +=
        Line(stack.has_rank() ? absl::StrCat("rank ", stack.rank()) : "no rank yet", ", worker ",
             stack.worker(),
             stack.has_collectives() ? ", after " + Count(stack.collectives(), "collective") : "",
             ": ", stack.place());
    for (const absl::string_view line : absl::StrSplit(stack.text(), '\n', absl::SkipEmpty()))
      text += Line("  ", line);
  }
  return text;
}

std::string DescribeLogLine(const v1::LogLine& line) {
  const absl::Time time = absl::UnixEpoch() + absl::Seconds(line.time());
  return Line(absl::FormatTime("%Y-%m-%d %H:%M:%S", time, absl::LocalTimeZone()), " [",
              line.has_rank() ? absl::StrCat("rank ", line.rank()) : "coordinator", "] ",
              line.text());
}

}  // namespace ddp
