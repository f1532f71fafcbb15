#include "worker/train/trainer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/text.h"
#include "worker/train/open_device.h"
#include "worker/train/replica.h"

namespace ddp {
namespace {

absl::Status Diverged(absl::string_view what) {
  return BadInput(what, ". Lower optimizer.lr, or check that the data is normalized.");
}

class Trainer {
 public:
  Trainer(const Workload& workload, Replica& replica, Device& device, Journal* journal)
      : workload_(workload),
        schedule_(workload.schedule),
        replica_(replica),
        device_(device),
        journal_(journal) {}

  // The device works ahead of the host by up to its queue's depth.
  absl::Status Train() {
    int64_t launched = 0;
    for (int64_t step = 0; step < schedule_.total_steps(); ++step) {
      const int64_t horizon =
          std::min(step + device_.traits().queue_depth, schedule_.total_steps());
      for (; launched < horizon; ++launched) DDP_RETURN_IF_ERROR(Launch(launched));
      DDP_RETURN_IF_ERROR(Collect(step));
    }
    return absl::OkStatus();
  }

  // Batches are split and summed as in training, so the result is as exact.
  absl::StatusOr<Evaluation> Evaluate(const Dataset& test) {
    const int64_t batch = workload_.spec.global_batch();
    double loss = 0;
    double correct = 0;
    for (int64_t index = 0; index < DivideUp(test.size(), batch); ++index) {
      const Range positions = Piece({0, test.size()}, batch, index);
      const Replica::Pass& pass = replica_.PassFor(Phase::kTest, positions.size());
      samples_.resize(pass.share.size());
      std::iota(samples_.begin(), samples_.end(), positions.first + pass.share.first);
      DDP_RETURN_IF_ERROR(pass.routine->Launch(samples_));
      DDP_ASSIGN_OR_RETURN(const Totals totals, device_.Collect());
      loss += totals.loss;
      correct += totals.correct;
    }
    if (!std::isfinite(loss)) {
      return Diverged(
          absl::StrCat("the test loss is not finite after step ", schedule_.total_steps()));
    }
    const auto samples = static_cast<double>(test.size());
    return Evaluation{loss / samples, correct / samples};
  }

 private:
  absl::Status Launch(int64_t step) {
    const StepPlan plan = schedule_.Plan(step);
    const Replica::Pass& pass = replica_.PassFor(Phase::kTrain, plan.positions.size());
    samples_.resize(pass.share.size());
    schedule_.SamplesAt(plan.epoch, plan.positions.first + pass.share.first, samples_);
    return pass.routine->Launch(samples_);
  }

  absl::Status Collect(int64_t step) {
    DDP_ASSIGN_OR_RETURN(const Totals totals, device_.Collect());
    if (!std::isfinite(totals.loss)) {
      return Diverged(absl::StrCat("the loss is ", std::isnan(totals.loss) ? "NaN" : "infinite",
                                   " at step ", step + 1));
    }
    const StepPlan plan = schedule_.Plan(step);
    if (journal_ != nullptr)
      journal_->Record({step + 1, plan.epoch + 1, plan.positions.size(), totals});
    return absl::OkStatus();
  }

  const Workload& workload_;
  const Schedule& schedule_;
  Replica& replica_;
  Device& device_;
  Journal* journal_;
  std::vector<int64_t> samples_;
};

absl::Status CheckFinite(const Workload& workload, std::span<const float> weights) {
  for (const Parameter& parameter : workload.model.parameters()) {
    const std::span<const float> values = parameter.In(weights);
    if (!std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); })) {
      return Diverged(absl::StrCat(Quoted(parameter.name), " holds NaN or infinity after step ",
                                   workload.schedule.total_steps()));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunJob(const v1::JobSpec& spec, const Membership& membership, Device& device,
                    Journal& journal) {
  DDP_ASSIGN_OR_RETURN(const Workload workload, Workload::Load(spec));
  DDP_RETURN_IF_ERROR(membership.Agree(
      "model or data files under the same paths. Copy the same files to every host.",
      workload.ContentDigest()));
  DDP_ASSIGN_OR_RETURN(const std::string transport, device.Join(membership));
  DDP_ASSIGN_OR_RETURN(const auto replica, Replica::Create(device, workload, membership));
  // The output is touched only once no rank has anything to object to.
  DDP_RETURN_IF_ERROR(membership.Barrier());

  const bool leads = membership.rank == 0;
  if (leads) {
    v1::TrainingPlan plan = workload.Plan();
    plan.set_workers(membership.size);
    plan.set_transport(transport);
    plan.set_precision(device.traits().has_reduced_precision ? spec.precision() : "fp32");
    DDP_RETURN_IF_ERROR(journal.Begin(spec.output(), plan, FullFingerprint(device)));
  }
  Trainer trainer(workload, *replica, device, leads ? &journal : nullptr);
  DDP_RETURN_IF_ERROR(trainer.Train());

  DDP_ASSIGN_OR_RETURN(const std::vector<float> weights, replica->ReadWeights());
  DDP_RETURN_IF_ERROR(CheckFinite(workload, weights));
  std::optional<Evaluation> evaluation;
  if (workload.test) {
    DDP_ASSIGN_OR_RETURN(evaluation, trainer.Evaluate(*workload.test));
  }
  DDP_RETURN_IF_ERROR(membership.Agree("weights at the end. Check their hardware.",
                                       WeightsDigest(workload.model.parameters(), weights)));
  return leads ? journal.Succeed(workload.model, weights, evaluation) : absl::OkStatus();
}

}  // namespace ddp
