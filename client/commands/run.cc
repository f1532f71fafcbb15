// ddpctl run: torchrun's command line, as a job.

#include <unistd.h>

#include <filesystem>

#include <absl/strings/match.h>

#include "client/commands/commands.h"
#include "common/job/job_file.h"
#include "common/os/cores.h"
#include "common/os/files.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

// In a shipped folder, the script must be named from that folder.
absl::Status PlaceScript(const CommandLine& line, std::string& script, v1::JobSpec& spec) {
  if (access(script.c_str(), R_OK) != 0) return SystemError("cannot read " + script);
  const fs::path path = fs::absolute(script).lexically_normal();
  if (spec.workdir().empty() && spec.ship()) spec.set_workdir(path.parent_path());
  if (spec.workdir().empty()) return absl::OkStatus();
  const fs::path relative =
      path.lexically_relative(fs::absolute(spec.workdir()).lexically_normal());
  if (spec.ship() && *relative.begin() == "..")
    return BadInput(script, " is not inside --workdir ", line.run.workdir, ", which is shipped.");
  script = spec.ship() ? "./" + relative.string() : path.string();
  return absl::OkStatus();
}

absl::StatusOr<v1::JobSpec> SpecFor(const CommandLine& line) {
  const RunOptions& run = line.run;
  v1::JobSpec spec;
  spec.set_ship(line.local.workers.empty() && !run.no_ship);
  if (!run.workdir.empty()) spec.set_workdir(fs::absolute(run.workdir));
  if (!run.output.empty()) spec.set_output(fs::absolute(run.output));
  if (run.max_restarts >= 0) spec.set_max_restarts(run.max_restarts);
  std::vector<std::string> words = run.words;
  if (run.no_python ? absl::StrContains(words[0], '/') && words[0][0] != '/' : !run.module)
    DDP_RETURN_IF_ERROR(PlaceScript(line, words[0], spec));
  const char* python = std::getenv("PYTHON_EXEC");
  if (!run.no_python) spec.add_command(python != nullptr ? python : "python3");
  if (run.module) spec.add_command("-m");
  spec.mutable_command()->Add(words.begin(), words.end());
  return spec;
}

}  // namespace

absl::StatusOr<int> Run(const CommandLine& given) {
  CommandLine line = given;
  const RunOptions& run = line.run;
  if (run.words.empty()) return BadInput("name a script, as in: ddpctl run --local 2 train.py");

  if (run.nodes != "1" && run.nodes != "1:1") {
    return BadInput(
        "--nnodes takes only 1. For several hosts, start a cluster and give --workers.");
  }
  std::vector<std::string> settings;
  std::string& local = line.local.workers;
  if (local.empty() && run.standalone) local = "1";
  if (local == "gpu" || local == "cpu") {
    settings.emplace_back(local == "gpu" ? "device=cuda" : "device=cpu");
    local = local == "gpu" ? "auto" : absl::StrCat(UsableCores());
  }
  if (!local.empty() && (line.detach || !line.workers.empty()))
    return BadInput("--detach and --workers are for a cluster. Remove them, or the local flags.");
  if (!line.workers.empty()) {
    DDP_ASSIGN_OR_RETURN(const auto range, ParseWorkerRange(line.workers));
    settings.push_back(absl::StrCat("workers={min: ", range.first, ", max: ", range.second, "}"));
  }
  for (const std::string& variable : run.variables) settings.push_back("env." + variable);
  line.overrides.insert(line.overrides.begin(), settings.begin(), settings.end());
  DDP_ASSIGN_OR_RETURN(const v1::JobSpec spec, SpecFor(line));
  return SubmitAndFollow(line, [&](const std::vector<std::string>& overrides) {
    return CompleteTypedJob(spec, overrides);
  });
}

}  // namespace ddp
