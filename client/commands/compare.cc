// ddpctl compare: runs a short stretch of a job under each set-up.

#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <set>

#include <absl/strings/match.h>

#include "client/api/coordinator_client.h"
#include "client/api/interruption.h"
#include "client/api/shipping.h"
#include "client/commands/commands.h"
#include "client/ui/comparison.h"
#include "common/base/digest.h"
#include "common/job/job_check.h"
#include "common/job/taken_gpus.h"

namespace ddp {
namespace {

using Trial = v1::Comparison::Trial;

constexpr double kSecondsATrial = 3;
constexpr int64_t kPilotSteps = 3;

class Comparer {
 public:
  Comparer(const Context& context, const CompareOptions& options, v1::JobSpec spec)
      : context_(context), options_(options), spec_(std::move(spec)) {}

  absl::StatusOr<v1::Comparison> Run() {
    DDP_ASSIGN_OR_RETURN(const int available, Connect());
    const CompareOptions& options = options_;
    std::set<int> counts(options.worker_counts.begin(), options.worker_counts.end());
    for (int count = 1; options.worker_counts.empty() && count < 2 * available; count *= 2)
      counts.insert(std::min(count, available));
    if (*counts.rbegin() > available)
      return BadInput("--workers asks for ", *counts.rbegin(), ", but there are ", available, ".");
    std::set<int64_t> batches(options.batches.begin(), options.batches.end());
    if (batches.empty()) batches = {spec_.global_batch()};
    std::vector<std::string> strategies = options.strategies;
    for (std::string& strategy : strategies) strategy = WithoutStrategyAlias(strategy);
    if (strategies.empty()) strategies = {"ddp", "sharded", "data_parallel", "model_parallel"};

    comparison_.set_name(spec_.name());
    for (const int64_t batch : batches) {
      steps_ = options.steps;
      for (const int count : counts) {
        // One worker does the same under every strategy.
        for (const std::string& strategy :
             count == 1 ? std::vector<std::string>{"ddp"} : strategies)
          DDP_RETURN_IF_ERROR(Try(strategy, count, batch));
      }
    }
    DrawConclusions(comparison_);
    return comparison_;
  }

 private:
  // Returns the number of workers. Local ones keep their cores when fewer are in use.
  absl::StatusOr<int> Connect() {
    if (options_.local.workers.empty()) {
      DDP_ASSIGN_OR_RETURN(client_, context_.Connect());
    } else {
      DDP_ASSIGN_OR_RETURN(const LocalPlan plan, LocalPlan::Make(options_.local, spec_.device()));
      DDP_ASSIGN_OR_RETURN(local_, LocalCluster::Start(plan, false));
      DDP_RETURN_IF_ERROR(local_->AwaitWorkers(client_.emplace(local_->Connect())));
    }
    DDP_ASSIGN_OR_RETURN(const v1::ClusterStatus status, client_->Status());
    std::map<std::string, int> idle;  // By fingerprint.
    std::map<std::string, TakenGpus> gpus;
    int most = 0;
    for (const v1::Worker& worker : status.workers()) {
      const bool suits = spec_.device() == "auto" || spec_.device() == worker.device().kind();
      const std::string& fingerprint = worker.device().fingerprint();
      if (suits && worker.state() == v1::Worker::idle &&
          gpus[fingerprint].Take(worker.device(), worker.host()))
        most = std::max(most, ++idle[fingerprint]);
    }
    if (most == 0)
      return BadInput(
          "the cluster has no idle worker for this job. Wait, or compare with --local N.");
    return most;
  }

  v1::JobSpec SpecFor(const std::string& strategy, int workers, int64_t batch) const {
    v1::JobSpec spec = spec_;
    spec.set_strategy(strategy == "sharded" ? "ddp" : strategy);
    spec.set_shard_optimizer(strategy == "sharded");
    if (strategy != "model_parallel") spec.clear_stages();
    spec.mutable_workers()->set_min(workers);
    spec.mutable_workers()->set_max(workers);
    spec.set_global_batch(batch);
    spec.mutable_data()->clear_test();
    spec.mutable_data()->clear_validation();
    spec.mutable_data()->clear_validation_split();
    spec.mutable_checkpoint()->set_every_steps(0);
    spec.mutable_checkpoint()->set_every_seconds(0);
    spec.clear_evaluation();
    spec.clear_verify();
    spec.clear_resume();
    spec.clear_trace();
    return spec;
  }

  absl::StatusOr<v1::Job> Train(v1::JobSpec spec, int64_t steps) {
    std::error_code ignored;
    const std::string place =
        local_ ? (std::filesystem::temp_directory_path(ignored) / "ddpctl").string()
               : spec_.output();
    spec.set_output(absl::StrCat(place, "-compare-", absl::Hex(RandomBits())));
    spec.set_steps(steps);
    DDP_ASSIGN_OR_RETURN(const v1::SubmitJobRequest request,
                         RequestFor(*client_, spec, local_ != nullptr));
    DDP_ASSIGN_OR_RETURN(const v1::Job queued, interruption_.Submit(*client_, request));
    absl::StatusOr<v1::Job> job = client_->Watch(queued.id(), [](const v1::JobUpdate& update) {
      return update.job().state() != v1::Job::waiting;
    });
    if (job.ok() && job->state() == v1::Job::waiting) {
      client_->Cancel(job->id()).IgnoreError();
      job = BadInput("a worker was lost during the comparison. Run it again.");
    }
    std::filesystem::remove_all(spec.output(), ignored);
    if (job.ok() && (job->state() == v1::Job::cancelled || interruption_.signal() != 0))
      return BadInput("the comparison was cancelled");
    return job;
  }

  absl::Status Try(const std::string& strategy, int workers, int64_t batch) {
    std::cerr << "trying " << strategy << " on " << Count(workers, "worker") << " at global batch "
              << batch << '\n';
    const v1::JobSpec spec = SpecFor(strategy, workers, batch);
    DDP_ASSIGN_OR_RETURN(v1::Job job, Train(spec, steps_ > 0 ? steps_ : kPilotSteps));
    // A batch's trials have one length, so that their digests can be compared.
    if (steps_ == 0 && job.state() == v1::Job::succeeded) {
      steps_ = std::max<int64_t>(
          std::llround(kSecondsATrial * kPilotSteps / job.result().train_seconds()),
          2 * kPilotSteps);
      DDP_ASSIGN_OR_RETURN(job, Train(spec, steps_));
    }
    Trial& trial = *comparison_.add_trials();
    trial.set_strategy(strategy == "sharded" ? "sharded ddp" : strategy);
    trial.set_workers(workers);
    trial.set_global_batch(batch);
    trial.set_error(job.error());
    if (job.state() == v1::Job::succeeded) Record(job, trial);
    return absl::OkStatus();
  }

  void Record(const v1::Job& job, Trial& trial) {
    trial.set_steps(job.result().steps());
    trial.set_samples_per_second(job.result().samples_per_second());
    trial.set_weights_digest(job.result().weights_digest());
    trial.set_peak_resident_bytes(job.result().peak_memory_bytes());
    for (const v1::Member& member : job.members()) {
      const v1::RankTimes& times = member.times();
      const double total =
          std::max(times.compute_seconds() + times.wait_seconds() + times.load_seconds(), 1e-9) *
          job.members_size();
      trial.set_compute_share(trial.compute_share() + times.compute_seconds() / total);
      trial.set_communication_share(trial.communication_share() + times.wait_seconds() / total);
      trial.set_input_share(trial.input_share() + times.load_seconds() / total);
      trial.set_planned_bytes(std::max(trial.planned_bytes(), times.planned_bytes()));
      trial.set_peak_resident_bytes(
          std::max(trial.peak_resident_bytes(), times.peak_resident_bytes()));
      comparison_.set_device(member.device());
    }
  }

  const Context& context_;
  const CompareOptions& options_;
  const v1::JobSpec spec_;
  Interruption interruption_{/*is_local=*/true};  // A trial is of no use without this process.
  std::unique_ptr<LocalCluster> local_;
  std::optional<CoordinatorClient> client_;
  int64_t steps_ = 0;
  v1::Comparison comparison_;
};

// Only an earlier report is replaced.
absl::Status CheckReportPath(const std::filesystem::path& path) {
  if (access(path.parent_path().c_str(), W_OK) != 0)
    return SystemError("--report: cannot write to " + path.parent_path().string());
  if (access(path.c_str(), F_OK) != 0 ||
      absl::StrContains(ReadFile(path, 1 << 24).value_or(""), "<title>ddpctl compare: "))
    return absl::OkStatus();
  return BadInput("--report: ", path.string(),
                  " exists, and is no earlier report. Choose another file.");
}

}  // namespace

ExitStatus Compare(const Context& context, const CompareOptions& options) {
  DDP_ASSIGN_OR_RETURN(const v1::JobSpec spec, options.job.Load());
  if (!spec.command().empty())
    return BadInput(options.job.path, " has a command. compare needs a job with a model.");
  const std::string report =
      std::filesystem::absolute(options.report.empty() ? "." : options.report);
  DDP_RETURN_IF_ERROR(CheckReportPath(report));
  BlockStopSignals();
  DDP_ASSIGN_OR_RETURN(v1::Comparison comparison, Comparer(context, options, spec).Run());
  const auto ran = [](const Trial& trial) { return trial.error().empty(); };
  if (std::none_of(comparison.trials().begin(), comparison.trials().end(), ran))
    return BadInput(comparison.trials(0).error());

  comparison.set_report(Printable(report));
  std::string text = Line(comparison.name(), "; each worker: ", comparison.device()) +
                     FormatTable(RowsOf(comparison)) + "\n";
  for (const std::string& finding : comparison.findings()) text += Line(finding);
  context.Print(comparison, text + Line("report: ", report));
  const std::string page = HtmlReport(comparison);
  const absl::string_view pieces[] = {page};
  DDP_RETURN_IF_ERROR(
      WriteFileAtomically(report, absl::StrCat(report, ".", getpid(), ".draft"), pieces));
  return 0;
}

}  // namespace ddp
