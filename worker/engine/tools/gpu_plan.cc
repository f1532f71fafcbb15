#include "worker/engine/tools/gpu_plan.h"

#include <set>

#include <absl/strings/str_split.h>

#include "common/base/text.h"
#include "common/job/schedule.h"
#include "worker/engine/backend/open_device.h"
#include "worker/engine/workload/workload.h"

namespace ddp::engine {
namespace {

// One for each phase and each size of micro-batch.
absl::StatusOr<std::vector<Graph>> GraphsOf(const v1::JobSpec& spec, const DeviceTraits& traits) {
  DDP_ASSIGN_OR_RETURN(const Workload workload, Workload::Load(spec, traits));
  std::vector<Graph> graphs;
  for (const auto& [phase, data] : workload.data) {
    std::set<int64_t, std::greater<>> sizes;
    for (const int64_t batch : workload.BatchSizes(phase)) {
      const BatchSplit split = {batch, workload.micro_batch};
      sizes.insert({split.SamplesOf(0).size(), split.SamplesOf(split.micro_batches() - 1).size()});
    }
    for (const int64_t samples : sizes) {
      DDP_ASSIGN_OR_RETURN(graphs.emplace_back(), workload.GraphFor(phase, samples));
    }
  }
  return graphs;
}

void Describe(const NodePlan& plan, v1::GpuPlanReport::Choice& choice) {
  choice.set_node(Printable(plan.node));
  choice.set_problem(plan.problem);
  choice.set_engine(plan.engine);
  choice.set_last_resort(plan.last_resort);
  choice.set_workspace_bytes(plan.workspace_bytes);
  choice.set_refusal(Printable(plan.refusal));
}

}  // namespace

absl::StatusOr<v1::GpuPlanReport> ReportGpuPlan(const std::string& gpu, const v1::JobSpec& spec) {
  DDP_ASSIGN_OR_RETURN(const GpuPlan plan, PlanForGpu(gpu, std::bind_front(GraphsOf, spec)));
  v1::GpuPlanReport report;
  report.set_gpu(plan.gpu);
  report.set_cudnn(plan.cudnn);
  report.set_kernels(plan.kernels);
  for (const NodePlan& each : plan.convolutions) Describe(each, *report.add_convolutions());
  for (const NodePlan& each : plan.attention) Describe(each, *report.add_attention());
  for (const absl::string_view line :
       absl::StrSplit(plan.compiler_warnings, '\n', absl::SkipWhitespace()))
    report.add_warnings(Printable(line));
  report.add_notes(
      "Engines that are compiled at run time are hidden, unless this host's driver can load them. "
      "A "
      "GPU takes them for fused attention, and often for depthwise convolutions. cuBLASLt's "
      "choices "
      "and workspaces are not known.");
  return report;
}

}  // namespace ddp::engine
