#include "worker/engine/train/trainer.h"

#include <algorithm>
#include <cmath>

#include <absl/cleanup/cleanup.h>

#include "common/base/digest.h"
#include "common/base/text.h"
#include "common/os/pages.h"
#include "worker/engine/backend/open_device.h"
#include "worker/engine/train/checkpoint.h"

namespace ddp::engine {
namespace {

constexpr double kRollCallSeconds = 0.25;
constexpr double kCheckSeconds = 10;

absl::Status CheckFinite(const Workload& workload, const TrainingState& state) {
  for (const Parameter& parameter : workload.model.parameters()) {
    const std::span<const float> values =
        std::span(state.values).subspan(parameter.offset, Volume(parameter.shape));
    if (!std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); })) {
      return Diverged(absl::StrCat(Quoted(parameter.name), " holds NaN or infinity after step ",
                                   state.steps()));
    }
  }
  return absl::OkStatus();
}

}  // namespace

Trainer::Trainer(const Workload& workload, Device& device, RunRecorder& recorder,
                 std::string run_id)
    : workload_(workload),
      spec_(workload.spec),
      schedule_(workload.schedule),
      device_(device),
      recorder_(recorder),
      run_id_(std::move(run_id)),
      fingerprint_(FullFingerprint(device)),
      executor_(device, workload),
      checkpoints_(workload, fingerprint_,
                   [&recorder](const std::string& text) { recorder.Warn(text); }) {
  if (spec_.trace()) device_.Trace([this](const Activity& activity) { trace_.Add(activity); });
}

absl::Status Trainer::Run(int64_t generation, const runtime::Membership& membership) {
  generation_ = generation;
  membership_ = &membership;
  if (!leads()) {
    folder_ = nullptr;
    recorder_.Resign();
  }
  absl::Status status = Participate();
  // Peers may still be reading what this rank sent last.
  if (!status.ok()) device_.Leave();
  return status;
}

absl::Status Trainer::Participate() {
  device_.Leave();
  DDP_ASSIGN_OR_RETURN(const std::string transport, device_.Join(*membership_));
  DDP_RETURN_IF_ERROR(HasWholeReplicas(spec_) ? CatchUp() : CatchUpInPieces());
  DDP_RETURN_IF_ERROR(CompareEngines());
  if (leads()) DDP_RETURN_IF_ERROR(TakeOutput(transport));
  if (steps() == 0 && membership_->host_ranks.size() < membership_->size)
    DDP_RETURN_IF_ERROR(CheckOutputIsShared());

  Balance balance({std::min(spec_.global_batch(), workload_.train().size()), workload_.micro_batch},
                  membership_->size, executor_.sharding().strategy().stages);
  stretch_ = {.ends_in_check = executor_.sharding().is_whole()};
  since_step_ = {};
  while (true) {
    DDP_ASSIGN_OR_RETURN(const int64_t next, SyncPoint(balance));
    if (finished()) return Conclude();
    DDP_RETURN_IF_ERROR(TrainUntil(next));
  }
}

// Whoever is furthest ahead sends its state to the rest.
absl::Status Trainer::CatchUp() {
  DDP_RETURN_IF_ERROR(executor_.TakePlace(membership_->rank, membership_->size));

  DDP_ASSIGN_OR_RETURN(const RecoveryPlan handover,
                       AgreeOnLeader(*membership_, standing(), [this] { return Restore(); }));
  if (!handover.behind.empty()) DDP_RETURN_IF_ERROR(HandOver(handover, true));
  return executor_.PlaceValues();
}

absl::Status Trainer::CompareEngines() {
  if (device_.traits().kind == "cpu" || spec_.mix_fingerprints()) return absl::OkStatus();
  return AgreeOnEngines(*membership_, device_.Engines());
}

absl::Status Trainer::HandOver(const RecoveryPlan& handover, bool with_values) {
  DDP_ASSIGN_OR_RETURN(const std::shared_ptr<TrainingState> state,
                       with_values ? Snapshot() : std::make_shared<TrainingState>(state_));
  state->history.resize(handover.standing.steps);
  state->validations.resize(handover.standing.validations);
  std::vector<float> best = state->best_weights ? *state->best_weights : std::vector<float>();
  best.resize(handover.standing.has_best_weights * workload_.model.weights().size());
  double scalars[] = {state->train_seconds, state->mixed ? 1.0 : 0.0};
  for (const std::span<std::byte> part : {std::as_writable_bytes(std::span(state->values)),
                                          std::as_writable_bytes(std::span(state->history)),
                                          std::as_writable_bytes(std::span(state->validations)),
                                          std::as_writable_bytes(std::span(best)),
                                          std::as_writable_bytes(std::span<double>(scalars))}) {
    DDP_RETURN_IF_ERROR(executor_.Spread(handover.leader, handover.behind, part));
  }
  if (membership_->rank == handover.leader) return absl::OkStatus();
  state->train_seconds = scalars[0];
  state->mixed = scalars[1] != 0;
  state->best_weights =
      best.empty() ? nullptr : std::make_shared<std::vector<float>>(std::move(best));
  Adopt(std::move(*state));
  rollbacks_ = handover.standing.rollbacks;
  return absl::OkStatus();
}

absl::StatusOr<StateVersion> Trainer::Restore() {
  const bool ours = runtime::OutputFolder::BelongsTo(spec_.output(), run_id_);
  if (!ours && !spec_.resume()) return standing();
  DDP_ASSIGN_OR_RETURN(std::optional<TrainingState> saved,
                       LoadNewestCheckpoint(workload_, fingerprint_, [&](const std::string& text) {
                         recorder_.Warn(text);
                       }));
  if (saved) {
    Adopt(*std::move(saved));
  } else if (!ours) {
    return BadInput(
        "output: ", spec_.output(),
        " has no sound checkpoint to resume from. Check the path, or submit without --resume.");
  }
  return standing();
}

absl::Status Trainer::TakeOutput(const std::string& transport) {
  DDP_ASSIGN_OR_RETURN(
      folder_, runtime::OutputFolder::Claim(spec_.output(), run_id_, generation_, spec_.resume()));
  v1::JobResult result;
  result.set_fingerprint(fingerprint_);
  v1::TrainingPlan& plan = *result.mutable_plan() = workload_.Plan();
  plan.set_workers(membership_->size);
  plan.set_transport(transport);
  plan.set_precision(device_.traits().has_reduced_precision ? spec_.precision() : "fp32");
  plan.set_first_step(steps());
  plan.set_generation(generation_);
  plan.set_mixed_history(state_.mixed);
  plan.set_strategy(executor_.sharding().strategy().Name());
  plan.set_strategy_reason(strategy_reason_);
  for (const std::string& name : executor_.sharding().StageStarts())
    plan.add_stages(Printable(name));
  recorder_.Begin(generation_, folder_, workload_, state_, result);
  recorder_.Validated(state_.validations);
  return absl::OkStatus();
}

absl::Status Trainer::CheckOutputIsShared() {
  DDP_RETURN_IF_ERROR(membership_->Broadcast("").status());  // Rank 0 has claimed it by now.
  const bool sees = runtime::OutputFolder::BelongsTo(spec_.output(), run_id_);
  DDP_ASSIGN_OR_RETURN(const std::vector<std::string> answers,
                       GatherLetters(*membership_, sees ? "yes" : "no"));
  if (const int64_t blind = std::count(answers.begin(), answers.end(), "no"); blind > 0) {
    recorder_.Warn(absl::StrCat(
        "output is not on shared storage: ", Count(blind, "rank"), " cannot see it. If the job ",
        "pauses or loses all of its workers, it can continue only on rank 0's host."));
  }
  return absl::OkStatus();
}

// The device works ahead of the host by up to its queue's depth. Whatever was launched is
// collected, even after a failure, because it may have changed the weights.
absl::Status Trainer::TrainUntil(int64_t end) {
  absl::Status status;
  device_.ProfileInto(spec_.profile() ? &profile_ : nullptr);
  const absl::Cleanup only_training = [this] { device_.ProfileInto(nullptr); };
  for (int64_t launched = steps(); steps() < end;) {
    while (status.ok() && launched < std::min(steps() + device_.traits().queue_depth, end)) {
      const absl::StatusOr<int64_t> samples = membership_->over.stop_requested()
                                                  ? runtime::GenerationOver()
                                                  : executor_.LaunchStep(launched);
      status = samples.status();
      if (status.ok()) ++launched, stretch_.samples += *samples;
    }
    if (launched == steps()) break;
    DDP_RETURN_IF_ERROR(Collect());
  }
  return status;
}

absl::Status Trainer::Collect() {
  DDP_ASSIGN_OR_RETURN(const BatchStats stats, device_.Collect());
  if (!std::isfinite(stats.loss)) {
    return Diverged(absl::StrCat("the loss is ", std::isnan(stats.loss) ? "NaN" : "infinite",
                                 " at step ", steps() + 1));
  }
  state_.history.push_back(stats);
  const double seconds = std::exchange(since_step_, {}).Seconds();
  state_.train_seconds += seconds;
  longest_step_seconds_ = std::max(longest_step_seconds(), seconds);
  if (spec_.trace()) {
    const double now = WallClock();
    trace_.Add(
        {"step", Trace::kStepStream, std::max(now - seconds, std::exchange(step_end_, now)), now});
  }
  ++stretch_.steps;
  if (leads()) recorder_.Record(stats, state_.train_seconds);
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Trainer::SyncPoint(Balance& balance) {
  std::vector<Answer> answers(membership_->size);
  Answer& own = answers[membership_->rank] = {
      .times = executor_.TakeTimes(),
      .samples = stretch_.samples,
      .steps_to_next = StepsToNextRollCall(),
      .planned_bytes = executor_.planned_bytes(),
      .optimizer_bytes =
          executor_.sharding().ShardOf(membership_->rank).optimizer_size * int64_t{sizeof(float)}};
  const bool whole = executor_.sharding().is_whole();
  DDP_ASSIGN_OR_RETURN(const bool at_best, ValidateIfDue());
  const int64_t every = spec_.checkpoint().every_steps();
  const bool at_milestone =
      finished() || at_best || (every > 0 && steps() % every == 0 && stretch_.steps > 0);
  // A job for one worker has nobody to disagree with, so it spares itself the copies.
  const bool solitary = spec_.workers().max() == 1 && membership_->size == 1;
  const bool check_is_due =
      solitary ? CheckpointIsDue() : stretch_.ends_in_check || spec_.verify() > 0;
  std::shared_ptr<const TrainingState> checked;
  if (at_milestone || check_is_due) {
    const auto state = std::make_shared<TrainingState>(state_);
    DDP_ASSIGN_OR_RETURN(state->values, GatherValues(workload_.state_size(), false));
    checked = state;
  }
  if (checked != nullptr && whole) {
    DDP_ASSIGN_OR_RETURN(const std::string digest, DigestWithAudits(*checked));
    digest.copy(own.digest.data(), own.digest.size());
  }
  own.peak_resident_bytes = PeakResidentBytes();
  own.next_is_check = checked == nullptr &&
                      ((whole && since_check_.Seconds() > kCheckSeconds) || CheckpointIsDue());
  DDP_RETURN_IF_ERROR(executor_.AllGather(std::as_writable_bytes(std::span(answers))));

  if (const std::optional<v1::Dispute> dispute = FindDispute(answers)) return RollBack(*dispute);
  if (checked != nullptr) {
    if (whole || leads()) DDP_RETURN_IF_ERROR(CheckFinite(workload_, *checked));
    verified_ = (solitary || !whole) && !finished() ? nullptr : checked;
    since_check_ = {};
    if (leads() && steps() > 0 && (at_milestone || CheckpointIsDue())) {
      checkpoints_.Save(folder_, checked);
      since_checkpoint_ = {};
    }
  }
  if (balance.Observe(answers)) {
    DDP_RETURN_IF_ERROR(Rebalance(balance));
    DDP_RETURN_IF_ERROR(CompareEngines());  // A rank may have a new size of micro-batch.
  }
  if (leads()) {
    v1::TrainerEvent event;
    *event.mutable_times() = balance.times();
    recorder_.Post(std::move(event));
  }
  stretch_ = {.ends_in_check = answers[0].next_is_check != 0};
  int64_t next = std::min(steps() + answers[0].steps_to_next, schedule_.total_steps());
  for (const int64_t interval : {every, StepsBetweenValidations()}) {
    if (interval > 0) next = std::min(next, RoundUp(steps() + 1, interval));
  }
  return next;
}

bool Trainer::CheckpointIsDue() const {
  const double every = spec_.checkpoint().every_seconds();
  return every > 0 && since_checkpoint_.Seconds() >= every;
}

int64_t Trainer::StepsToNextRollCall() const {
  constexpr int64_t kAtFirst = 8;
  if (stretch_.steps == 0) return kAtFirst;
  const double pace = static_cast<double>(stretch_.steps) / stretch_.watch.Seconds();
  return std::max<int64_t>(std::llround(kRollCallSeconds * pace), 1);
}

// All ranks compute the same few micro-batches, which exactness says must come out the same.
absl::StatusOr<std::string> Trainer::DigestWithAudits(const TrainingState& state) {
  Digest digest;
  digest.Add(std::as_bytes(std::span(state.values)));
  if (spec_.verify() == 0 || membership_->size == 1) return digest.Hex();
  const int64_t size = executor_.audit_size();
  const double pieces_each =
      static_cast<double>(stretch_.steps * DivideUp(spec_.global_batch(), workload_.micro_batch)) /
      membership_->size;
  std::vector<int64_t> samples(size);
  for (int64_t audit = 0; audit < std::max<int64_t>(std::llround(spec_.verify() * pieces_each), 1);
       ++audit) {
    schedule_.SamplesAt(steps(), audit * size % (workload_.train().size() - size + 1), samples);
    DDP_ASSIGN_OR_RETURN(const std::string gradient, executor_.Audit(samples));
    digest.Add(gradient);
  }
  executor_.TakeTimes();  // Audits would distort the balance.
  return digest.Hex();
}

absl::Status Trainer::RollBack(v1::Dispute dispute) {
  dispute.set_reason(absl::StrCat("the workers' results differ after step ", steps()));
  v1::TrainerEvent event;
  *event.mutable_dispute() = dispute;
  recorder_.Report(generation_, event);
  // A rank that never saw a state verified falls behind all that did.
  rollbacks_ = verified_ == nullptr ? 0 : rollbacks_ + 1;
  Adopt(verified_ == nullptr ? TrainingState{executor_.InitialValues(workload_.state_size())}
                             : *verified_);
  return runtime::PeerLost(dispute.reason());
}

absl::Status Trainer::Save(int64_t generation) {
  if (steps() == 0 || (generation == 0 && folder_ == nullptr)) return absl::OkStatus();
  if (!Without(executor_.sharding().Changing(), executor_.Has()).empty())
    return BadInput(
        "this worker has only a part of the state, so the job will go back to its last checkpoint");
  device_.Leave();
  if (generation > 0) {
    recorder_.Flush();
    DDP_ASSIGN_OR_RETURN(
        folder_, runtime::OutputFolder::Claim(spec_.output(), run_id_, generation, spec_.resume()));
  }
  DDP_ASSIGN_OR_RETURN(const std::shared_ptr<TrainingState> state, Snapshot());
  checkpoints_.Save(folder_, state);
  checkpoints_.AwaitIdle();
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<TrainingState>> Trainer::Snapshot() {
  auto state = std::make_shared<TrainingState>(state_);
  DDP_ASSIGN_OR_RETURN(state->values, executor_.ReadValues(workload_.state_size()));
  return state;
}

void Trainer::Adopt(TrainingState state) {
  if (!state.values.empty()) executor_.SetPieces(StateShard(std::exchange(state.values, {})));
  state_ = std::move(state);
}

}  // namespace ddp::engine
