#include "client/commands/torchrun.h"

#include <unistd.h>

#include <iostream>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>

#include "common/base/text.h"

namespace ddp {
namespace {

std::string Pet(const std::string& flag) {
  const std::string name = "PET_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag, {{"-", "_"}}));
  const char* value = std::getenv(name.c_str());
  return value == nullptr ? "" : value;
}

bool IsOn(const std::string& value) { return !value.empty() && value != "0"; }

std::string Given(const RunOptions& options, const std::string& flag) {
  return options.torchrun.contains(flag) ? options.torchrun.at(flag) : "";
}

bool SpansHosts(const RunOptions& options) {
  return !options.nodes.empty() && options.nodes != "1" && options.nodes != "1:1";
}

void SayWhatIsOpen(const RunOptions& options) {
  std::string store = Given(options, "rdzv-endpoint");
  if (store.empty()) {
    const std::string port = Given(options, "master-port");
    store = absl::StrCat(Given(options, "master-addr"), ":", port.empty() ? "29500" : port);
  }
  std::cerr << "note: the hosts meet in PyTorch's store at " << Printable(store)
            << ". That host listens on every interface, and Gloo and NCCL open more ports on each. "
               "None has a password or encryption, so keep them to a network that you trust.\n";
}

}  // namespace

absl::StatusOr<RunOptions> WithPetVariables(RunOptions options) {
  if (!options.workers.empty() || options.launch.detach) return options;  // It is for a cluster.
  const auto fill = [](std::string& value, const std::string& flag) {
    if (value.empty()) value = Pet(flag);
  };
  fill(options.nodes, "nnodes");
  fill(options.launch.local.workers, "nproc-per-node");
  for (const TorchrunFlag& flag : kTorchrunFlags) {
    if (flag.has_value || IsOn(Pet(flag.name))) fill(options.torchrun[flag.name], flag.name);
  }
  options.standalone |= IsOn(Pet("standalone"));
  options.module |= IsOn(Pet("module"));
  options.no_python |= IsOn(Pet("no-python"));
  const std::string restarts = Pet("max-restarts");
  if (options.max_restarts < 0 && !restarts.empty() &&
      !absl::SimpleAtoi(restarts, &options.max_restarts))
    return BadInput("PET_MAX_RESTARTS is ", Quoted(restarts), ". Give a number.");
  return options;
}

std::string FlagForAgent(const RunOptions& options) {
  if (SpansHosts(options)) return "--nnodes " + options.nodes;
  for (const TorchrunFlag& flag : kTorchrunFlags) {
    if (flag.needs_agent && !Given(options, flag.name).empty())
      return absl::StrCat("--", flag.name);
  }
  return "";
}

absl::Status BecomeAgent(const std::string& python, const RunOptions& options) {
  const LaunchOptions& launch = options.launch;
  if (options.exact || options.world_size > 0 || !options.workers.empty() || launch.detach ||
      launch.resume || !options.output.empty() || !options.overrides.empty() ||
      !options.workdir.empty() || !options.requirements.empty()) {
    return BadInput(Printable(FlagForAgent(options)),
                    " goes only with torchrun's own flags and --env. For the others on several "
                    "hosts, start a cluster and give --workers.");
  }
  std::vector<std::string> words = {python, "-m", "torch.distributed.run"};
  const auto pass = [&](const std::string& flag, const std::string& value) {
    if (!value.empty()) words.push_back(absl::StrCat("--", flag, "=", value));
  };
  pass("nnodes", options.nodes);
  pass("nproc-per-node", launch.local.workers);
  if (options.max_restarts >= 0) pass("max-restarts", absl::StrCat(options.max_restarts));
  for (const TorchrunFlag& flag : kTorchrunFlags) {
    if (flag.has_value) {
      pass(flag.name, Given(options, flag.name));
    } else if (!Given(options, flag.name).empty()) {
      words.push_back(absl::StrCat("--", flag.name));
    }
  }
  if (options.standalone) words.emplace_back("--standalone");
  if (options.module) words.emplace_back("--module");
  if (options.no_python) words.emplace_back("--no-python");
  words.insert(words.end(), options.words.begin(), options.words.end());
  for (const std::string& variable : options.variables) {
    const size_t equals = variable.find('=');
    if (equals == std::string::npos) return BadInput("--env takes NAME=VALUE.");
    setenv(variable.substr(0, equals).c_str(), variable.substr(equals + 1).c_str(), /*replace=*/1);
  }
  if (SpansHosts(options)) SayWhatIsOpen(options);
  return Execute(std::move(words));
}

absl::Status ApplyTorchrunFlags(RunOptions& options) {
  options.launch.logs = {Given(options, "log-dir"), Given(options, "redirects"),
                         Given(options, "tee"), Given(options, "local-ranks-filter")};
  const std::string rank = Given(options, "node-rank");
  if (!rank.empty() && rank != "0")
    return BadInput("--node-rank is ", Quoted(rank), ", but there is one host. Give --nnodes too.");
  const std::string port = Given(options, "master-port");
  if (int number = 0; !port.empty() && !(absl::SimpleAtoi(port, &number) && number >> 16 == 0))
    return BadInput("--master-port is ", Quoted(port), ". Give a number up to 65535.");
  const std::pair<const char*, const char*> variables[] = {{"master-port", "DDP_MASTER_PORT"},
                                                           {"rdzv-id", "TORCHELASTIC_RUN_ID"},
                                                           {"role", "ROLE_NAME"}};
  for (const auto& [flag, name] : variables) {
    if (const std::string value = Given(options, flag); !value.empty())
      options.variables.push_back(absl::StrCat(name, "=", value));
  }
  const auto is_given = [](const auto& flag) { return !flag.second.empty(); };
  options.standalone |= options.workers.empty() && std::ranges::any_of(options.torchrun, is_given);
  return absl::OkStatus();
}

absl::Status Execute(std::vector<std::string> words) {
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  execvp(arguments[0], arguments.data());
  return SystemError("cannot run " + words[0]);
}

}  // namespace ddp
