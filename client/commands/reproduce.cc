#include <filesystem>

#include <google/protobuf/util/json_util.h>

#include "client/commands/commands.h"
#include "client/commands/staged_files.h"
#include "common/base/text.h"
#include "common/job/gpu_probe.h"
#include "common/job/job_check.h"
#include "ddp/v1/model_tools.pb.h"

namespace ddp {
namespace {

absl::StatusOr<v1::JobResult> ReadResult(const std::string& output) {
  const std::string path = output + "/result.json";
  const absl::StatusOr<std::string> text = ReadFile(path, 1 << 24);
  if (!text.ok())
    return BadInput(text.status().message(), ". Give a finished run's output folder.");
  v1::JobResult result;
  google::protobuf::util::JsonParseOptions lenient;
  lenient.ignore_unknown_fields = true;
  if (const auto parsed = google::protobuf::util::JsonStringToMessage(*text, &result, lenient);
      !parsed.ok())
    return BadInput(path, " is damaged: ", parsed.message().as_string());
  if (result.plan().job_number() > 0)
    return BadInput(path, " is a script's. Compare a script's runs with ddpctl check.");
  if (!result.has_job())
    return BadInput(path, " does not record its job, as it comes from an earlier release.");
  if (const std::optional<JobProblem> problem = CheckJob(*result.mutable_job()))
    return BadInput(path, ": job: ", problem->message);
  return result;
}

void TakePaths(const v1::JobSpec& moved, v1::JobSpec& spec) {
  spec.set_model(moved.model());
  spec.set_init(moved.init());
  *spec.mutable_data()->mutable_train() = moved.data().train();
}

std::string InWords(const v1::Reproduction& found, const v1::JobSpec& spec) {
  const std::string stretch = absl::StrCat("steps ", WithCommas(found.from_step() + 1), " to ",
                                           WithCommas(found.to_step()));
  if (found.same()) {
    return Line("reproduced: ", stretch, " give the stored ",
                found.stored_state_digest().empty() ? "weights" : "checkpoint", ", bit for bit") +
           Line("weights digest ", found.weights_digest());
  }
  return Line("not reproduced: ", stretch, " give other bits than the stored ones") +
         (spec.reduction() == "fast" ? Line("the run had reduction: fast, which is not exact")
          : found.stored_fingerprint().empty()
              ? Line("the run's history is mixed: some of its steps ran on another fingerprint")
          : found.stored_fingerprint() != found.fingerprint()
              ? Line("the run had the fingerprint ", Quoted(found.stored_fingerprint()),
                     ", and this host has ", Quoted(found.fingerprint()))
              : Line("the fingerprints are equal, so a device erred or a stored file was changed"));
}

}  // namespace

ExitStatus Reproduce(const Context& context, const ReproduceOptions& options) {
  v1::ReproduceRequest request;
  request.set_output(options.output);
  StagedFiles staged;
  DDP_RETURN_IF_ERROR(staged.Stage("output", *request.mutable_output()));
  if (options.from >= 0) request.set_from_step(options.from);
  DDP_ASSIGN_OR_RETURN(*request.mutable_result(), ReadResult(request.output()));
  v1::JobSpec& spec = *request.mutable_result()->mutable_job();
  if (!options.job.path.empty()) {
    DDP_ASSIGN_OR_RETURN(const v1::JobSpec moved, options.job.Load());
    TakePaths(moved, spec);
  }
  spec.mutable_data()->clear_test();  // No weight depends on them.
  spec.mutable_data()->clear_validation();
  spec.clear_memory_limit();
  DDP_RETURN_IF_ERROR(staged.Stage(spec));
  spec.set_device(request.result().fingerprint().starts_with("cpu") ? "cpu" : "auto");
  DDP_ASSIGN_OR_RETURN(const std::string device, DeviceFor(spec));
  DDP_ASSIGN_OR_RETURN(const auto found, AskTrainer<v1::Reproduction>({"reproduce", device},
                                                                      request.SerializeAsString()));
  context.Print(found, InWords(found, spec));
  return found.same() ? 0 : 1;
}

}  // namespace ddp
