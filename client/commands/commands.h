#pragma once

#include <functional>
#include <string>
#include <vector>

#include "client/api/coordinator_client.h"
#include "client/local/local_cluster.h"
#include "common/base/status.h"

namespace ddp {

// What only `ddpctl run` takes.
struct RunOptions {
  std::vector<std::string> words;  // The script and its arguments.
  bool module = false;
  bool no_python = false;
  bool standalone = false;
  bool no_ship = false;
  std::string nodes = "1";
  int max_restarts = -1;
  std::string workdir;
  std::string output;
  std::vector<std::string> variables;
};

// What only `ddpctl plan` and `ddpctl compare` take.
struct AdviceOptions {
  std::vector<std::string> hardware;
  std::string link;
  double speed = 1;
  std::vector<int> worker_counts;
  std::vector<int64_t> batches;
  std::vector<std::string> strategies;
  int64_t steps = 0;
  std::string report = "compare.html";
};

// Everything that ddpctl's command line can say.
struct CommandLine {
  CoordinatorAccess coordinator;
  std::string config;
  bool json = false;
  std::string job_file;
  std::vector<std::string> overrides;
  LocalOptions local;
  bool detach = false;
  std::string job_id;
  bool follow = false;
  bool resume = false;
  std::string workers;  // "4" or "2-8".
  std::string worker_name;
  bool undo = false;
  std::string model;
  std::vector<int64_t> sample_shape;
  std::vector<std::string> inputs;
  std::string labels;
  std::string weights;
  bool raw_outputs = false;
  RunOptions run;
  AdviceOptions advice;
  bool trace = false;
  bool profile = false;
  std::string folder;
  std::vector<std::string> hosts;
  std::string token_name;
  std::string role = "user";
  bool once = false;
  std::string gpu = "h100";
};

// Prints `message` if JSON was asked for, otherwise `words`.
void Print(const CommandLine& line, const google::protobuf::Message& message,
           const std::string& words);

absl::StatusOr<CoordinatorClient> Connect(const CommandLine& line);

// The engine's name for the device of this host that suits the job.
absl::StatusOr<std::string> DeviceFor(const v1::JobSpec& spec);

// Reads "4" or "2-8".
absl::StatusOr<std::pair<int, int>> ParseWorkerRange(const std::string& text);

using JobLoader =
    std::function<absl::StatusOr<v1::JobSpec>(const std::vector<std::string>& overrides)>;

// Each returns the exit status, or an error that is still to be shown.
absl::StatusOr<int> Submit(const CommandLine& line);
absl::StatusOr<int> SubmitAndFollow(const CommandLine& line, const JobLoader& load);
absl::StatusOr<int> Run(const CommandLine& line);
absl::StatusOr<int> ShowStatus(const CommandLine& line);
absl::StatusOr<int> ShowJobs(const CommandLine& line);
absl::StatusOr<int> ShowWorkers(const CommandLine& line);
absl::StatusOr<int> ShowLogs(const CommandLine& line);
absl::StatusOr<int> Cancel(const CommandLine& line);
absl::StatusOr<int> Scale(const CommandLine& line);
absl::StatusOr<int> Pause(const CommandLine& line);
absl::StatusOr<int> Resume(const CommandLine& line);
absl::StatusOr<int> Drain(const CommandLine& line);
absl::StatusOr<int> Plan(const CommandLine& line);
absl::StatusOr<int> Compare(const CommandLine& line);
absl::StatusOr<int> Doctor(const CommandLine& line);
absl::StatusOr<int> Inspect(const CommandLine& line);
absl::StatusOr<int> Evaluate(const CommandLine& line);
absl::StatusOr<int> Predict(const CommandLine& line);
absl::StatusOr<int> Download(const CommandLine& line);
absl::StatusOr<int> Top(const CommandLine& line);
absl::StatusOr<int> Init(const CommandLine& line);
absl::StatusOr<int> CreateToken(const CommandLine& line);
absl::StatusOr<int> ListTokens(const CommandLine& line);
absl::StatusOr<int> RevokeToken(const CommandLine& line);

}  // namespace ddp
