// The commands that take a script: `run`, with torchrun's command line, and `check`.

#include <unistd.h>

#include <filesystem>
#include <iostream>

#include <absl/strings/match.h>

#include "client/commands/commands.h"
#include "client/commands/torchrun.h"
#include "common/job/gpu_probe.h"
#include "common/job/job_file.h"
#include "common/os/cores.h"
#include "common/os/files.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

std::string Python() {
  const char* python = std::getenv("PYTHON_EXEC");
  return python != nullptr ? python : "python3";
}

// In a shipped folder, the script must be named from that folder.
absl::Status PlaceScript(const RunOptions& options, std::string& script, v1::JobSpec& spec) {
  if (access(script.c_str(), R_OK) != 0) return SystemError("cannot read " + script);
  const fs::path path = fs::absolute(script).lexically_normal();
  if (spec.workdir().empty() && spec.ship()) spec.set_workdir(path.parent_path());
  if (spec.workdir().empty()) return absl::OkStatus();
  const fs::path relative =
      path.lexically_relative(fs::absolute(spec.workdir()).lexically_normal());
  if (spec.ship() && *relative.begin() == "..")
    return BadInput(script, " is not inside --workdir ", options.workdir, ", which is shipped.");
  script = spec.ship() ? "./" + relative.string() : path.string();
  return absl::OkStatus();
}

absl::StatusOr<v1::JobSpec> SpecFor(const RunOptions& options, bool local) {
  v1::JobSpec spec;
  spec.set_ship(!local && !options.no_ship);
  if (!options.workdir.empty()) spec.set_workdir(fs::absolute(options.workdir));
  spec.set_output(options.output);
  spec.set_requirements(options.requirements);
  spec.set_exact(options.exact);
  if (options.world_size > 0) spec.set_world_size(options.world_size);
  if (options.max_restarts >= 0) spec.set_max_restarts(options.max_restarts);
  std::vector<std::string> words = options.words;
  if (options.no_python ? absl::StrContains(words[0], '/') && words[0][0] != '/' : !options.module)
    DDP_RETURN_IF_ERROR(PlaceScript(options, words[0], spec));
  if (!options.no_python) spec.add_command(options.requirements.empty() ? Python() : "python3");
  if (options.module) spec.add_command("-m");
  spec.mutable_command()->Add(words.begin(), words.end());
  return spec;
}

}  // namespace

ExitStatus Run(const Context& context, const RunOptions& typed) {
  if (typed.words.empty()) return BadInput("name a script, as in: ddpctl run --local 2 train.py");
  DDP_ASSIGN_OR_RETURN(RunOptions options, WithPetVariables(typed));
  if (!FlagForAgent(options).empty()) return BecomeAgent(Python(), options);
  DDP_RETURN_IF_ERROR(ApplyTorchrunFlags(options));
  std::vector<std::string> settings;
  LaunchOptions launch = options.launch;
  std::string& local = launch.local.workers;
  if (local.empty() && options.standalone) local = "1";
  if (local == "auto" && UsableCores() > 1 && !UsableGpus().ok()) {
    std::cerr << "note: without a GPU, auto starts one worker, where torchrun starts one for each "
                 "core. For that, give --nproc-per-node cpu.\n";
  }
  if (local == "gpu" || local == "cpu") {
    settings.emplace_back(local == "gpu" ? "device=cuda" : "device=cpu");
    local = local == "gpu" ? "auto" : absl::StrCat(UsableCores());
  }
  if (!local.empty() && (launch.detach || !options.workers.empty()))
    return BadInput("--detach and --workers are for a cluster. Remove them, or the local flags.");
  if (!options.workers.empty()) {
    DDP_ASSIGN_OR_RETURN(const auto range, ParseWorkerRange(options.workers));
    settings.push_back(absl::StrCat("workers={min: ", range.first, ", max: ", range.second, "}"));
  }
  for (const std::string& variable : options.variables) settings.push_back("env." + variable);
  settings.insert(settings.end(), options.overrides.begin(), options.overrides.end());
  DDP_ASSIGN_OR_RETURN(const v1::JobSpec spec, SpecFor(options, !local.empty()));
  return SubmitAndFollow(context, launch, settings, [&](const std::vector<std::string>& overrides) {
    return CompleteTypedJob(spec, overrides);
  });
}

ExitStatus Check(const Context& context, const CheckOptions& options) {
  if (options.words.empty()) return BadInput("name a script, as in: ddpctl check train.py");
  if (access(options.words[0].c_str(), R_OK) != 0)
    return SystemError("cannot read " + options.words[0]);
  std::vector<std::string> words = {Python(),
                                    "-m",
                                    "ddpctl._check",
                                    fs::read_symlink("/proc/self/exe"),
                                    absl::StrCat(options.steps),
                                    context.json ? "json" : "table"};
  words.insert(words.end(), options.words.begin(), options.words.end());
  return Execute(std::move(words));
}

}  // namespace ddp
