#include "worker/engine/tools/gpu_plan.h"

#include <set>

#include <absl/strings/str_split.h>

#include "common/base/text.h"
#include "common/job/schedule.h"
#include "worker/engine/backend/open_device.h"
#include "worker/engine/workload/workload.h"

namespace ddp::engine {
namespace {

using GraphKeys = std::vector<std::pair<Phase, int64_t>>;

// One for each phase and each size of micro-batch, which go into `keys`.
absl::StatusOr<std::vector<Graph>> GraphsOf(const Workload& workload, GraphKeys& keys) {
  std::vector<Graph> graphs;
  for (const auto& [phase, data] : workload.data) {
    std::set<int64_t, std::greater<>> sizes;
    for (const int64_t batch : workload.BatchSizes(phase)) {
      const BatchSplit split = {batch, workload.micro_batch};
      sizes.insert({split.SamplesOf(0).size(), split.SamplesOf(split.micro_batches() - 1).size()});
    }
    for (const int64_t samples : sizes) {
      DDP_ASSIGN_OR_RETURN(graphs.emplace_back(), workload.GraphFor(phase, samples));
      keys.emplace_back(phase, samples);
    }
  }
  return graphs;
}

void DescribeStep(const Workload& workload, const GraphKeys& keys, const GpuPlan& plan,
                  v1::GpuPlanReport::Step& step) {
  const BatchSplit split = {workload.BatchSizes(Phase::kTrain)[0], workload.micro_batch};
  GpuCost total;
  for (int64_t i = 0; i < split.micro_batches(); ++i) {
    const std::pair key(Phase::kTrain, split.SamplesOf(i).size());
    total.Add(plan.costs[std::ranges::find(keys, key) - keys.begin()]);
  }
  const auto pass_over = [&](int vectors) {
    const auto bytes =
        static_cast<double>(vectors * workload.model.trained_size() * FloatPtr::kSize);
    return GpuCost{0, bytes, 1, bytes / plan.bytes_a_second};
  };
  total.Add(pass_over(3), split.micro_batches() - 1);  // The tree's additions.
  total.Add(pass_over(3 + 2 * workload.slots));        // The update.
  step.set_samples(split.samples);
  step.set_micro_batch(workload.micro_batch);
  step.set_precision(workload.spec.precision());
  step.set_flops(total.flops);
  step.set_bytes_moved(total.bytes);
  step.set_launches(total.launches);
  step.set_predicted_seconds(total.seconds);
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
  std::optional<Workload> workload;
  GraphKeys keys;
  const auto graphs = [&](const DeviceTraits& traits) -> absl::StatusOr<std::vector<Graph>> {
    DDP_ASSIGN_OR_RETURN(workload, Workload::Load(spec, traits));
    return GraphsOf(*workload, keys);
  };
  DDP_ASSIGN_OR_RETURN(const GpuPlan plan, PlanForGpu(gpu, graphs));
  v1::GpuPlanReport report;
  if (!plan.costs.empty()) DescribeStep(*workload, keys, plan, *report.mutable_step());
  for (const std::string& warning : workload->warnings) report.add_notes(Printable(warning));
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
      "A GPU takes them for fused attention, and often for depthwise convolutions. cuBLASLt's "
      "choices and workspaces are not known.");
  return report;
}

}  // namespace ddp::engine
