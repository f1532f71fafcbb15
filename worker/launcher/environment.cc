#include "worker/launcher/environment.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <filesystem>

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "common/base/text.h"
#include "common/os/cores.h"

namespace ddp {
namespace {

// The network interface that has `address`, or "".
std::string InterfaceOf(const std::string& address) {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return "";
  std::string name;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    char text[NI_MAXHOST];
    if (entry->ifa_addr == nullptr) continue;
    const socklen_t size =
        entry->ifa_addr->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    if (getnameinfo(entry->ifa_addr, size, text, sizeof text, nullptr, 0, NI_NUMERICHOST) == 0 &&
        address == text) {
      name = entry->ifa_name;
    }
  }
  freeifaddrs(list);
  return name;
}

void AddTorchruns(const v1::Prepare& job, const v1::Assignment& assignment, int port,
                  Subprocess::Environment& variables) {
  const std::pair<const char*, int64_t> numbers[] = {
      {"RANK", assignment.rank()},
      {"ROLE_RANK", assignment.rank()},
      {"LOCAL_RANK", assignment.rank() - assignment.host_first_rank()},
      {"GROUP_RANK", assignment.place().host_rank()},
      {"WORLD_SIZE", assignment.world_size()},
      {"ROLE_WORLD_SIZE", assignment.world_size()},
      {"LOCAL_WORLD_SIZE", assignment.host_size()},
      {"GROUP_WORLD_SIZE", assignment.place().hosts()},
      {"MASTER_PORT", port},
      {"TORCHELASTIC_RESTART_COUNT", assignment.generation() - 1},
      {"TORCHELASTIC_MAX_RESTARTS", job.spec().max_restarts()}};
  for (const auto& [name, number] : numbers) variables[name] = absl::StrCat(number);
  variables["MASTER_ADDR"] = assignment.place().first_address();
  const std::pair<std::string, std::string> usual[] = {{"ROLE_NAME", "default"},
                                                       {"TORCHELASTIC_RUN_ID", job.run_id()},
                                                       {"TORCHELASTIC_USE_AGENT_STORE", "True"}};
  for (const auto& [name, value] : usual) {
    if (!job.spec().env().contains(name)) variables[name] = value;
  }
  variables["TORCHELASTIC_ERROR_FILE"] = "/dev/null";  // We read the traceback itself.
  variables["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";
  variables.emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
  // Left alone, Gloo looks up the host's name, which often gives an address that peers cannot use.
  if (const std::string interface = InterfaceOf(assignment.address()); !interface.empty())
    variables.emplace("GLOO_SOCKET_IFNAME", interface);
}

}  // namespace

Subprocess::Environment EnvironmentFor(const v1::Prepare& job, const WorkerDevice& device,
                                       const v1::Assignment& assignment, int port) {
  Subprocess::Environment variables = Subprocess::Inherited();
  for (const auto& [name, value] : job.spec().env()) variables[name] = value;
  variables["PWD"] = std::filesystem::current_path();
  variables.emplace("PYTHONUNBUFFERED", "1");
  const int share = std::max(UsableCores() / std::max(assignment.host_size(), 1), 1);
  if (job.spec().has_world_size()) {  // Threads split sums, so the worker must not choose them.
    variables["OMP_NUM_THREADS"] = variables["MKL_NUM_THREADS"] =
        job.spec().env().contains("OMP_NUM_THREADS") ? job.spec().env().at("OMP_NUM_THREADS") : "1";
    variables["DDP_WORLD_SIZE"] = absl::StrCat(job.spec().world_size());
    variables["DDP_ADAPT"] = job.spec().exact() ? "trainers" : "collectives";
  }
  variables.emplace("OMP_NUM_THREADS", absl::StrCat(device.gpu.empty() ? device.threads : share));
  if (assignment.world_size() > 0) AddTorchruns(job, assignment, port, variables);

  variables["DDP_DEVICE"] = "cpu";
  if (!device.gpu.empty()) {
    // The host's ranks must see each other's GPUs, for NCCL to use the links between them.
    const bool seated = assignment.world_size() > 0;
    variables["CUDA_VISIBLE_DEVICES"] =
        seated ? absl::StrJoin(assignment.place().host_gpus(), ",") : device.gpu;
    variables["DDP_DEVICE"] =
        absl::StrCat("cuda:", assignment.rank() - assignment.host_first_rank());
  } else if (job.spec().device() == "cpu") {
    variables["CUDA_VISIBLE_DEVICES"] = "";
  }
  return variables;
}

Range RanksOf(const v1::JobSpec& spec, const v1::Assignment& assignment, Range workers) {
  const auto share = [&](int64_t worker) {
    return EvenShare({0, spec.world_size()}, assignment.world_size(), worker);
  };
  return {share(workers.first).first, share(workers.end - 1).end};
}

void SetFixedRank(const v1::JobSpec& spec, const v1::Assignment& assignment, int64_t rank,
                  Subprocess::Environment& variables) {
  const int first = assignment.host_first_rank();
  const Range host = RanksOf(spec, assignment, {first, first + assignment.host_size()});
  variables["RANK"] = variables["ROLE_RANK"] = absl::StrCat(rank);
  variables["WORLD_SIZE"] = variables["ROLE_WORLD_SIZE"] = absl::StrCat(spec.world_size());
  variables["LOCAL_WORLD_SIZE"] = absl::StrCat(host.size());
  // Scripts take it for their GPU's number, so ranks that share a GPU share it too.
  if (variables["DDP_DEVICE"] == "cpu") variables["LOCAL_RANK"] = absl::StrCat(rank - host.first);
  variables["DDP_HOST_FIRST_RANK"] = absl::StrCat(host.first);
  variables["DDP_WORKERS"] = absl::StrCat(assignment.world_size());
  variables["DDP_ADDRESS"] = assignment.address();
}

absl::StatusOr<std::string> FindProgram(const std::string& word,
                                        const Subprocess::Environment& environment) {
  if (absl::StrContains(word, '/')) return word;
  const std::string path = environment.contains("PATH") ? environment.at("PATH") : "/usr/bin:/bin";
  for (const absl::string_view folder : absl::StrSplit(path, ':', absl::SkipEmpty())) {
    const std::string file = absl::StrCat(folder, "/", word);
    std::error_code ignored;
    if (std::filesystem::is_regular_file(file, ignored) && access(file.c_str(), X_OK) == 0)
      return file;
  }
  return BadInput("there is no program ", Quoted(word),
                  " on the worker's PATH. Give its path, or set env.PATH.");
}

absl::StatusOr<int> FreePort() {
  const UniqueFd probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address = {.sin_family = AF_INET};
  socklen_t size = sizeof address;
  if (bind(probe.get(), reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      getsockname(probe.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    return SystemError("cannot find a free port");
  }
  return ntohs(address.sin_port);
}

}  // namespace ddp
