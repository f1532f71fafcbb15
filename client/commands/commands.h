#pragma once

#include <functional>

#include "client/commands/context.h"
#include "client/local/local_cluster.h"
#include "client/ui/rank_logs.h"

// Each of ddpctl's commands, with its options. client/main.cc has their flags.

namespace ddp {

// Starting a job.

// How `submit` and `run` start a job, and whether they follow it.
struct LaunchOptions {
  LocalOptions local;
  bool resume = false;
  bool reschedule = false;
  bool detach = false;
  LogOptions logs;
};
using JobLoader =
    std::function<absl::StatusOr<v1::JobSpec>(const std::vector<std::string>& overrides)>;
ExitStatus SubmitAndFollow(const Context& context, const LaunchOptions& options,
                           const std::vector<std::string>& overrides, const JobLoader& load);

struct SubmitOptions {
  JobFile job;
  LaunchOptions launch;
  bool trace = false;
  bool profile = false;
};
ExitStatus Submit(const Context& context, const SubmitOptions& options);

struct RunOptions {
  std::vector<std::string> words;  // The script and its arguments.
  LaunchOptions launch;
  std::string workers;  // "4" or "2-8".
  bool module = false;
  bool no_python = false;
  bool standalone = false;
  bool no_ship = false;
  bool exact = false;
  int world_size = 0;
  std::string nodes;
  std::map<std::string, std::string> torchrun;  // By the names of kTorchrunFlags. "" is unset.
  int max_restarts = -1;
  std::string workdir;
  std::string requirements;
  std::string output;
  std::vector<std::string> variables;
  std::vector<std::string> overrides;
};
ExitStatus Run(const Context& context, const RunOptions& options);

struct CheckOptions {
  std::vector<std::string> words;  // The script and its arguments.
  int steps = 12;
};
// Becomes the Python package's checker, and returns only if that fails.
ExitStatus Check(const Context& context, const CheckOptions& options);

// Watching and steering a cluster.

struct NoOptions {};
ExitStatus ShowWorkers(const Context& context, const NoOptions& options);

struct JobOptions {
  std::string job_id;
  bool force = false;
};
// Without an id, of the whole cluster.
ExitStatus ShowStatus(const Context& context, const JobOptions& options);
ExitStatus ShowStacks(const Context& context, const JobOptions& options);
ExitStatus Pause(const Context& context, const JobOptions& options);
ExitStatus Resume(const Context& context, const JobOptions& options);
ExitStatus Migrate(const Context& context, const JobOptions& options);

struct JobFilter {
  bool IsEmpty() const { return states.empty() && owner.empty() && name.empty(); }

  std::vector<std::string> states;
  std::string owner;
  std::string name;
  int last = 0;
};
absl::StatusOr<v1::ListJobsResponse> FindJobs(const CoordinatorClient& client,
                                              const JobFilter& filter);
ExitStatus ShowJobs(const Context& context, const JobFilter& filter);

struct CancelOptions {
  std::vector<std::string> job_ids;
  JobFilter filter;
};
ExitStatus Cancel(const Context& context, const CancelOptions& options);

struct LogsOptions {
  std::string job_id;
  bool follow = false;
};
ExitStatus ShowLogs(const Context& context, const LogsOptions& options);

struct ScaleOptions {
  std::string job_id;
  std::string workers;
  bool force = false;
};
ExitStatus Scale(const Context& context, const ScaleOptions& options);

struct DrainOptions {
  std::string worker_name;
  bool undo = false;
  bool force = false;
};
ExitStatus Drain(const Context& context, const DrainOptions& options);

struct DownloadOptions {
  std::string job_id;
  std::string folder;
};
ExitStatus Download(const Context& context, const DownloadOptions& options);

struct BackupOptions {
  std::string folder;
};
ExitStatus BackUp(const Context& context, const BackupOptions& options);

struct TopOptions {
  bool once = false;
};
ExitStatus Top(const Context& context, const TopOptions& options);

// Advice.

struct PlanOptions {
  JobFile job;
  LocalOptions local;
  std::vector<std::string> hardware;
  std::string link;
  double speed = 1;
  std::string gpu;
};
ExitStatus Plan(const Context& context, const PlanOptions& options);
// For a GPU that need not be here.
ExitStatus PlanForGpu(const Context& context, const JobFile& job, const std::string& gpu,
                      bool lists_engines);

struct CompareOptions {
  JobFile job;
  LocalOptions local;
  std::vector<int> worker_counts;
  std::vector<int64_t> batches;
  std::vector<std::string> strategies;
  int64_t steps = 0;
  std::string report = "compare.html";
};
ExitStatus Compare(const Context& context, const CompareOptions& options);

struct DoctorOptions {
  JobFile job;  // Only with --plan.
  std::string gpu = "h100";
};
ExitStatus Doctor(const Context& context, const DoctorOptions& options);

// Models, on this host.

// The engine's name for the device of this host that suits the job.
absl::StatusOr<std::string> DeviceFor(const v1::JobSpec& spec);

struct InspectOptions {
  std::string model;
  std::vector<int64_t> sample_shape;
};
ExitStatus Inspect(const Context& context, const InspectOptions& options);

struct InferenceOptions {
  JobFile job;
  std::vector<std::string> inputs;
  std::string labels;
  std::string weights;
  std::string split;
  bool raw_outputs = false;  // Only for `predict`.
};
ExitStatus Evaluate(const Context& context, const InferenceOptions& options);
ExitStatus Predict(const Context& context, const InferenceOptions& options);

struct ReproduceOptions {
  std::string output;
  int64_t from = -1;
  JobFile job;
};
ExitStatus Reproduce(const Context& context, const ReproduceOptions& options);

// Securing a cluster.

struct InitOptions {
  std::string folder;
  std::vector<std::string> hosts;
};
ExitStatus Init(const Context& context, const InitOptions& options);

struct TokenOptions {
  std::string name;
  // Only for a new one.
  std::string role = "user";
  std::optional<int> max_priority;
  std::optional<int> max_workers;
};
ExitStatus CreateToken(const Context& context, const TokenOptions& options);
ExitStatus ListTokens(const Context& context, const NoOptions& options);
ExitStatus RevokeToken(const Context& context, const TokenOptions& options);

}  // namespace ddp
