#include "coordinator/core/placement.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "common/job/taken_gpus.h"
#include "common/net/endpoint.h"

namespace ddp::coordinator {
namespace {

using WorkerList = std::vector<const WorkerInfo*>;

// Enough workers first, then GPUs, then more workers.
auto Merit(const v1::JobSpec& spec, const WorkerList& pool) {
  const int64_t workers = std::ssize(OneOfEachGpu(pool));
  const bool enough = workers >= spec.workers().min();
  return std::tuple(enough, enough && pool[0]->hello.device().kind() == "cuda", workers);
}

WorkerList BestPoolBy(const v1::JobSpec& spec, const WorkerList& candidates, bool scripts) {
  std::map<std::pair<std::string, int>, WorkerList> pools;
  for (const WorkerInfo* info : candidates) {
    const v1::Device& device = info->hello.device();
    const std::string fingerprint =
        scripts ? ScriptFingerprint(spec, device) : device.fingerprint();
    // Even a mix stays within one kind and one protocol, since those have different collectives.
    pools[{spec.mix_fingerprints() ? device.kind() : fingerprint, info->hello.protocol()}]
        .push_back(info);
  }
  WorkerList best;
  for (auto& [key, pool] : pools) {
    if (best.empty() || Merit(spec, pool) > Merit(spec, best)) best = std::move(pool);
  }
  return best;
}

}  // namespace

std::string ScriptFingerprint(const v1::JobSpec& spec, const v1::Device& device) {
  if (spec.command().empty() || device.model().empty()) return device.fingerprint();
  const bool has_workers_python = spec.command(0) == "python3" && !spec.env().contains("PATH") &&
                                  !spec.env().contains("PYTHONPATH") &&
                                  spec.requirements_lock().empty();
  return has_workers_python ? absl::StrCat(device.model(), ", PyTorch ", device.pytorch())
                            : device.model();
}

// A command that never creates a ddpctl.Job needs no single PyTorch, and nobody knows beforehand.
WorkerList BestPool(const v1::JobSpec& spec, const WorkerList& candidates) {
  WorkerList best = BestPoolBy(spec, candidates, /*scripts=*/true);
  if (spec.command().empty() || spec.has_world_size() || std::get<0>(Merit(spec, best)))
    return best;
  WorkerList alike = BestPoolBy(spec, candidates, /*scripts=*/false);
  return std::get<0>(Merit(spec, alike)) ? alike : best;
}

WorkerList OneOfEachGpu(const WorkerList& workers) {
  TakenGpus gpus;
  WorkerList kept;
  for (const WorkerInfo* info : workers) {
    if (gpus.Take(info->hello.device(), info->hello.host())) kept.push_back(info);
  }
  return kept;
}

WorkerList Place(const v1::JobSpec& spec, const WorkerList& candidates) {
  WorkerList workers = OneOfEachGpu(BestPool(spec, candidates));
  OrderRanks(workers, "", "");
  return workers;
}

void OrderRanks(WorkerList& workers, const std::string& first_name,
                const std::string& first_host_id) {
  std::map<absl::string_view, int> on_host;
  for (const WorkerInfo* info : workers) ++on_host[info->hello.host_id()];
  std::map<std::tuple<bool, int, absl::string_view, absl::string_view, bool, absl::string_view>,
           const WorkerInfo*>
      ordered;
  for (const WorkerInfo* info : workers) {
    const v1::Hello& hello = info->hello;
    ordered[{hello.host_id() != first_host_id, -on_host[hello.host_id()], hello.host(),
             hello.host_id(), hello.name() != first_name, hello.name()}] = info;
  }
  std::transform(ordered.begin(), ordered.end(), workers.begin(),
                 [](const auto& entry) { return entry.second; });
}

absl::Status CheckReachable(const WorkerList& workers) {
  const auto is_local = [](const WorkerInfo* info) { return IsLoopback(info->hello.address()); };
  const auto local = std::find_if(workers.begin(), workers.end(), is_local);
  if (local == workers.end()) return absl::OkStatus();
  for (const WorkerInfo* other : workers) {
    if (is_local(other) || other->hello.host_id() == (*local)->hello.host_id()) continue;
    return BadInput("worker ", (*local)->hello.name(), " advertises ", (*local)->hello.address(),
                    ", which worker ", other->hello.name(), " cannot reach from another host. ",
                    "Start it with --advertise and its host's network address.");
  }
  return absl::OkStatus();
}

}  // namespace ddp::coordinator
