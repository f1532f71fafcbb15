#include "worker/engine/backend/cuda/dry_run.h"

#include <set>

#include <absl/strings/substitute.h>

#include "common/base/text.h"
#include "worker/engine/backend/cuda/fusion/kernel_cache.h"
#include "worker/engine/backend/cuda/libraries/attention.h"
#include "worker/engine/backend/cuda/lower/lower.h"

namespace ddp::engine::cuda {
namespace {

struct Card {
  const char* key;
  const char* name;
  int architecture, multiprocessors, shared_bytes, cache_bytes;
  // What large kernels usually reach, which is below the data sheet's figures.
  double bytes_a_second;
  std::array<double, 3> flops_a_second;  // By Precision.
};

constexpr Card kCards[] = {
    {"a100", "NVIDIA A100-SXM4-80GB", 80, 108, 166912, 40 << 20, 1.7e12, {17e12, 125e12, 250e12}},
    {"h100", "NVIDIA H100 80GB HBM3", 90, 132, 232448, 50 << 20, 2.8e12, {45e12, 300e12, 600e12}}};

// What cuDNN itself writes for CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION. It wants every key.
std::string JsonOf(const Card& card) {
  return absl::Substitute(
      R"({"deviceName": "$0", "deviceVer": $1, "multiProcessorCount": $2,
          "maxSharedMemoryPerBlockOptin": $3, "l2CacheSize": $4, "driverVer": $5,
          "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024,
          "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
          "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32, "warpSize": 32,
          "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "totalGlobalMem": 85017624576,
          "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "supportCoopLaunch": 1,
          "cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0})",
      card.name, 10 * card.architecture, card.multiprocessors, card.shared_bytes, card.cache_bytes,
      CUDART_VERSION);
}

absl::StatusOr<NodePlan> PlanOf(const Node& node, const std::string& problem,
                                const absl::StatusOr<const CudnnPlan*>& plan) {
  if (absl::IsUnimplemented(plan.status()))
    return NodePlan{
        .node = node.name, .problem = problem, .refusal = std::string(plan.status().message())};
  DDP_RETURN_IF_ERROR(plan.status());
  return NodePlan{node.name, problem, (*plan)->engine, (*plan)->last_resort,
                  (*plan)->workspace_bytes};
}

absl::Status PlanNodes(CudnnPlanner& planner, const Graph& graph, std::set<std::string>& seen,
                       GpuPlan& plan) {
  for (const Node& node : graph.nodes) {
    if (node.op >= Op::kConv && node.op <= Op::kConvWeightGradient) {
      const ConvProblem conv = {node.op, node.window, graph.precision};
      if (!seen.insert(conv.Description()).second) continue;
      NodePlan& added =
          plan.convolutions.emplace_back(NodePlan{node.name, conv.Description(), "cuBLASLt"});
      if (IsPlainGemm(node.window)) continue;
      DDP_ASSIGN_OR_RETURN(added, PlanOf(node, added.problem, PlanConv(planner, conv)));
    } else if (node.op == Op::kAttention || node.op == Op::kAttentionGradient) {
      const AttentionProblem problem = AttentionProblem::Of(node);
      if (!seen.insert(problem.Description()).second) continue;
      // All of its engines are compiled at run time, so finding none is no refusal.
      if (const auto attention = CudnnAttention::Plan(planner, problem); attention.ok()) {
        DDP_ASSIGN_OR_RETURN(plan.attention.emplace_back(),
                             PlanOf(node, problem.Description(), attention->plan()));
      }
    }
  }
  return absl::OkStatus();
}

// Each node takes as long as the slowest of its arithmetic, its memory and its launches.
GpuCost CostOf(const CudaProgram& program, const Card& card) {
  constexpr double kSecondsALaunch = 2e-6;
  const Graph& graph = program.graph;
  GpuCost total;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    GpuCost cost = {static_cast<double>(MultiplyAdds(node) * (node.attention.causal ? 1 : 2)),
                    static_cast<double>(program.bytes_moved[i]), std::ssize(program.calls[i])};
    cost.seconds = std::max({cost.flops / card.flops_a_second[static_cast<int>(graph.precision)],
                             cost.bytes / card.bytes_a_second,
                             static_cast<double>(cost.launches) * kSecondsALaunch});
    total.Add(cost);
  }
  return total;
}

}  // namespace

absl::StatusOr<GpuPlan> DryRun(const std::string& gpu, const GraphsFor& graphs_for) {
  const auto* card = std::ranges::find(kCards, gpu, &Card::key);
  if (card == std::end(kCards))
    return BadInput("--gpu: ", Quoted(gpu), " is neither h100 nor a100.");
  DDP_ASSIGN_OR_RETURN(const auto planner, CudnnPlanner::ForDescription(JsonOf(*card)));
  DDP_ASSIGN_OR_RETURN(
      const std::vector<Graph> graphs,
      graphs_for({.kind = "cuda", .fused_attention = FusedAttentionOn(card->architecture / 10)}));
  GpuPlan plan = {.gpu = card->name, .bytes_a_second = card->bytes_a_second};
  std::set<std::string> seen;
  for (const Graph& graph : graphs) DDP_RETURN_IF_ERROR(PlanNodes(*planner, graph, seen, plan));
  if (std::ranges::any_of(plan.convolutions,
                          [](const NodePlan& conv) { return conv.engine.empty(); }))
    return plan;

  std::vector<std::unique_ptr<CudaProgram>> programs;
  std::vector<const FusedKernel*> kernels;
  for (const Graph& graph : graphs) {
    DDP_ASSIGN_OR_RETURN(programs.emplace_back(), Lower(graph, {*planner, nullptr}));
    plan.costs.push_back(CostOf(*programs.back(), *card));
    for (const auto& kernel : programs.back()->kernels) kernels.push_back(kernel.get());
  }
  DDP_ASSIGN_OR_RETURN(const std::vector<Cubin> cubins,
                       CompileKernels(kernels, card->architecture));
  for (const Cubin& cubin : cubins) {
    plan.kernels += std::ssize(cubin.kernels);
    plan.compiler_warnings += cubin.warnings;
  }
  return plan;
}

}  // namespace ddp::engine::cuda
