#include <absl/strings/str_format.h>

#include "client/commands/commands.h"
#include "client/commands/staged_files.h"
#include "client/ui/describe.h"
#include "common/base/text.h"
#include "ddp/v1/model_tools.pb.h"

namespace ddp {
namespace {

std::string DescribeChoice(const v1::GpuPlanReport::Choice& choice) {
  const std::string heading = absl::StrCat(choice.node(), ": ", choice.problem(), "\n  ");
  if (choice.engine().empty()) return absl::StrCat(heading, "REFUSED: ", choice.refusal(), "\n");
  return absl::StrCat(heading, "engine ", choice.engine(),
                      choice.last_resort() ? " (a last resort)" : "", ", workspace ",
                      FormatBytes(choice.workspace_bytes()), "\n");
}

std::string DescribeGpuStep(const v1::GpuPlanReport::Step& step) {
  const auto samples = static_cast<double>(step.samples());
  return Line("a step of ", Count(step.samples(), "sample"), " in micro-batches of ",
              step.micro_batch(), ", in ", step.precision(), ":") +
         Line("  arithmetic:  ", absl::StrFormat("%.4g GFLOP", step.flops() / 1e9)) +
         Line("  bytes moved: ", FormatBytes(std::llround(step.bytes_moved())), ", or ",
              FormatBytes(std::llround(step.bytes_moved() / samples)), " a sample") +
         Line("  launches:    ", WithCommas(step.launches())) +
         Line("  predicted:   ", absl::StrFormat("%.3g ms", 1e3 * step.predicted_seconds()),
              ", or ", WithCommas(std::llround(samples / step.predicted_seconds())), " samples/s") +
         Line("The time is a prediction from these counts, and no measurement.");
}

std::string DescribeGpuPlan(const v1::GpuPlanReport& report, bool lists_engines) {
  std::string text = absl::StrCat(report.gpu(), ", cuDNN ", report.cudnn(), "\n");
  for (const auto* choices : {&report.convolutions(), &report.attention()}) {
    for (const auto& choice : *choices) {
      if (lists_engines || choice.engine().empty()) text += DescribeChoice(choice);
    }
  }
  if (lists_engines) text += Line(Count(report.kernels(), "generated kernel"), " compiled.");
  if (report.has_step()) text += DescribeGpuStep(report.step());
  for (const std::string& warning : report.warnings()) absl::StrAppend(&text, warning, "\n");
  for (const std::string& note : report.notes()) absl::StrAppend(&text, note, "\n");
  return text;
}

}  // namespace

ExitStatus PlanForGpu(const Context& context, const JobFile& job, const std::string& gpu,
                      bool lists_engines) {
  DDP_ASSIGN_OR_RETURN(v1::JobSpec spec, job.Load());
  StagedFiles staged;
  DDP_RETURN_IF_ERROR(staged.Stage(spec));
  if (spec.model().empty())
    return BadInput(job.path, " has no model. A plan is for the engine's jobs, not scripts.");
  DDP_ASSIGN_OR_RETURN(const auto report,
                       AskTrainer<v1::GpuPlanReport>({"gpu-plan", gpu}, spec.SerializeAsString()));
  context.Print(report, DescribeGpuPlan(report, lists_engines));
  const auto refused = [](const auto& conv) { return conv.engine().empty(); };
  return std::ranges::any_of(report.convolutions(), refused) ? 1 : 0;
}

}  // namespace ddp
