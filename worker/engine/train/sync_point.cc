#include "worker/engine/train/sync_point.h"

#include <cmath>

#include "common/base/digest.h"
#include "common/os/pages.h"
#include "worker/engine/data/file_watch.h"
#include "worker/engine/train/recovery.h"
#include "worker/runtime/comm/whereabouts.h"
#include "worker/runtime/elastic/consistency.h"

namespace ddp::engine {
namespace {

constexpr double kSyncSeconds = 0.25;
constexpr int64_t kStepsToFirstSync = 8;
constexpr double kCheckSeconds = 10;
constexpr double kCopySeconds = 300;  // The most work that a rollback loses.
constexpr double kDataCheckSeconds = 2;

}  // namespace

absl::Status CheckDataIsUnchanged() {
  const std::string path = FindOverwrittenFile();
  return path.empty() ? absl::OkStatus()
                      : absl::DataLossError(path + " was changed while the job trained on it");
}

void SyncPoint::BeginGeneration() {
  someone_has_notice_ = false;
  const ShardingPlan& sharding = executor_.sharding();
  const int64_t batch = std::min(workload_.spec.global_batch(), workload_.train().size());
  balancer_.emplace(runtime::LoadBalancer::Options{
      {batch, workload_.micro_batch}, sharding.ranks(), sharding.strategy().stages});
  state_.TakeStepSeconds();
  executor_.TakeWork();
  previous_step_ = state_.steps();
  check_is_due_ = sharding.is_whole() && !IsSolitary();
  copy_is_due_ = true;
}

absl::StatusOr<int64_t> SyncPoint::Meet() {
  const runtime::Doing doing("the sync point after step", state_.steps());
  const bool replicated = executor_.sharding().is_whole();
  runtime::CheckpointManager& checkpoints = session_.checkpoints();
  v1::RankReport own = ReportWork();
  DDP_ASSIGN_OR_RETURN(const bool at_best, evaluator_.ValidateIfDue());

  // The last copy of the state, and the files made from it, need the steps' room.
  if (state_.IsFinished())
    device_.Discard(executor_.sharding().ShardOf(session_.rank()).end.address());
  const bool at_milestone = state_.IsFinished() || at_best || someone_has_notice_ ||
                            (recent_steps() > 0 && checkpoints.IsDueAt(state_.steps()));
  const bool looks = at_milestone || (IsSolitary() ? checkpoints.IsOverdue()
                                                   : check_is_due_ || workload_.spec.verify() > 0);
  if (looks || since_data_check_.Seconds() > kDataCheckSeconds) {
    since_data_check_ = {};
    DDP_RETURN_IF_ERROR(CheckDataIsUnchanged());
  }
  DDP_ASSIGN_OR_RETURN(const bool in_shards, looks ? SaveInShards() : false);
  const bool on_device = looks && replicated && device_.traits().has_checksums && !at_milestone &&
                         !copy_is_due_ && !IsSolitary();
  std::shared_ptr<const TrainingState> whole;
  Checksum checksum;
  if (on_device) {
    DDP_ASSIGN_OR_RETURN(checksum, executor_.state().ChecksumOnDevice());
    since_check_ = {};
  } else if (looks && !in_shards) {
    DDP_ASSIGN_OR_RETURN(auto values, state_.GatherValues(workload_.state_size(), false));
    whole = state_.WithValues(std::move(values));
    since_copy_ = {};
  }
  if (on_device || (whole != nullptr && replicated)) {
    DDP_ASSIGN_OR_RETURN(
        std::string digest,
        DigestWithAudits(on_device ? std::as_bytes(std::span<const uint64_t>(&checksum.value, 1))
                                   : std::as_bytes(std::span(whole->values))));
    runtime::AddText(*own.mutable_digests(), "the state", std::move(digest));
  }
  // Only a copy can name the parameter that is no longer finite.
  own.set_wants_copy(whole == nullptr && (!checksum.all_finite || checkpoints.IsOverdue() ||
                                          since_copy_.Seconds() > kCopySeconds));
  own.set_wants_check(
      !checksum.all_finite ||
      (!looks && !shards_.is_pending() &&
       ((replicated && since_check_.Seconds() > kCheckSeconds) || checkpoints.IsOverdue())));
  own.set_has_notice(session_.Notice().has_value());
  own.set_is_writing(shards_.is_writing());
  if (shards_.is_pending()) own.set_steps_to_next(std::min(own.steps_to_next(), kStepsToFirstSync));
  own.mutable_times()->set_peak_resident_bytes(PeakResidentBytes());

  DDP_ASSIGN_OR_RETURN(const Reports reports, session_.AllGather(std::move(own)));
  DDP_RETURN_IF_ERROR(RollBackIfDiverged(reports));
  if (whole != nullptr) DDP_RETURN_IF_ERROR(Accept(whole, at_milestone));
  if (state_.IsFinished() || someone_has_notice_ ||
      std::ranges::none_of(reports, &v1::RankReport::is_writing))
    DDP_RETURN_IF_ERROR(shards_.Commit());
  DDP_RETURN_IF_ERROR(SeeLeaversOff(reports));
  DDP_RETURN_IF_ERROR(Balance(reports));
  return ScheduleNext(reports[0]);
}

// One meeting spreads the notice, and the next, before any further step, writes the checkpoint from
// which those that stay continue.
absl::Status SyncPoint::SeeLeaversOff(const Reports& reports) {
  if (state_.IsFinished()) return absl::OkStatus();
  if (!std::exchange(someone_has_notice_, false)) {
    someone_has_notice_ = std::ranges::any_of(reports, &v1::RankReport::has_notice);
    return absl::OkStatus();
  }
  DDP_ASSIGN_OR_RETURN(const bool goes, session_.SettleNotice());
  return goes ? absl::CancelledError() : absl::OkStatus();
}

absl::StatusOr<bool> SyncPoint::SaveInShards() {
  const ShardingPlan& sharding = executor_.sharding();
  if (sharding.is_whole() || sharding.ranks() == 1 || state_.steps() == 0) return false;
  DDP_ASSIGN_OR_RETURN(const bool possible, shards_.IsPossible());
  if (!possible) return false;
  DDP_RETURN_IF_ERROR(state_.BeginCheckpointInShards(shards_));
  if (state_.IsFinished()) {  // The result needs the weights, but not the optimizer's state.
    DDP_ASSIGN_OR_RETURN(auto weights,
                         state_.GatherValues(std::ssize(workload_.model.weights()), false));
    state_.set_verified(state_.WithValues(std::move(weights)));
  }
  return true;
}

bool SyncPoint::IsSolitary() const {
  return workload_.spec.workers().max() == 1 && executor_.sharding().ranks() == 1;
}

v1::RankReport SyncPoint::ReportWork() {
  const StepExecutor::Work work = executor_.TakeWork();
  v1::RankReport report;
  report.set_samples(work.samples);
  const double pace = static_cast<double>(recent_steps()) / since_previous_.Seconds();
  report.set_steps_to_next(recent_steps() == 0 ? kStepsToFirstSync
                                               : std::max(std::llround(kSyncSeconds * pace), 1LL));
  v1::RankTimes& times = *report.mutable_times();
  times.set_compute_seconds(work.times.compute);
  times.set_load_seconds(work.times.load);
  times.set_wait_seconds(work.times.wait);
  times.set_sent_bytes(work.times.sent_bytes);
  times.set_planned_bytes(executor_.state().reserved_bytes());
  times.set_optimizer_bytes(executor_.sharding().ShardOf(session_.rank()).optimizer_size *
                            FloatPtr::kSize);
  return report;
}

// All ranks compute the same few micro-batches, which exactness says must come out the same.
absl::StatusOr<std::string> SyncPoint::DigestWithAudits(std::span<const std::byte> state) {
  Digest digest;
  digest.Add(state);
  const v1::JobSpec& spec = workload_.spec;
  const int ranks = executor_.sharding().ranks();
  if (spec.verify() == 0 || ranks == 1) return digest.Hex();
  const int64_t available = workload_.train().size();
  const int64_t size = std::min(workload_.micro_batch, available);
  const double computed_each =
      static_cast<double>(recent_steps() * DivideUp(spec.global_batch(), workload_.micro_batch)) /
      ranks;
  std::vector<int64_t> samples(size);
  for (int64_t audit = 0; audit < std::max(std::llround(spec.verify() * computed_each), 1LL);
       ++audit) {
    workload_.schedule.SamplesAt(state_.steps(), audit * size % (available - size + 1), samples);
    DDP_ASSIGN_OR_RETURN(const std::string gradient, executor_.Audit(samples));
    digest.Add(gradient);
  }
  executor_.TakeWork();  // Audits would distort the balance.
  return digest.Hex();
}

absl::Status SyncPoint::RollBackIfDiverged(const Reports& reports) {
  const auto divergence = runtime::FindDivergence(session_.members(), reports);
  if (!divergence) return absl::OkStatus();
  v1::TrainerEvent event;
  v1::Dispute& dispute = *event.mutable_dispute();
  dispute.mutable_culprits()->Add(divergence->outvoted.begin(), divergence->outvoted.end());
  dispute.set_reason(absl::StrCat("the workers' results differ after step ", state_.steps()));
  session_.Report(event);
  state_.RollBack();
  return runtime::PeerLost(dispute.reason());
}

absl::Status SyncPoint::Accept(const std::shared_ptr<const TrainingState>& whole,
                               bool at_milestone) {
  const bool replicated = executor_.sharding().is_whole();
  for (const Parameter& parameter : workload_.model.parameters()) {
    if (!replicated && !session_.leads()) break;
    DDP_RETURN_IF_ERROR(state_.CheckFinite(
        parameter, std::span(whole->values).subspan(parameter.offset, Volume(parameter.shape))));
  }
  const bool can_roll_back = replicated && !IsSolitary();
  state_.set_verified(can_roll_back || state_.IsFinished() ? whole : nullptr);
  since_check_ = {};
  if (session_.leads() && state_.steps() > 0 &&
      (at_milestone || session_.checkpoints().IsOverdue()))
    state_.SaveCheckpoint(whole);
  return absl::OkStatus();
}

absl::Status SyncPoint::Balance(const Reports& reports) {
  runtime::LoadBalancer& balancer = *balancer_;
  if (balancer.Observe(reports)) {
    // An uneven share has more partial sums, for which a rank may have no room.
    DDP_ASSIGN_OR_RETURN(const bool fits, executor_.Fits(balancer.costs()));
    v1::DeviceReport own;
    own.set_fits(fits);
    DDP_ASSIGN_OR_RETURN(const auto devices, session_.AllGather(own));
    if (std::ranges::all_of(devices, &v1::DeviceReport::fits)) {
      const runtime::Doing doing("planning its new share", -1, runtime::Doing::kLongWork);
      DDP_RETURN_IF_ERROR(executor_.Rebalance(balancer.costs()));
      // A rank may now have a new size of micro-batch.
      DDP_RETURN_IF_ERROR(CompareEngines(workload_, device_, session_));
    } else {
      balancer.Freeze();
    }
  }
  if (session_.leads()) session_.recorder().PostTimes(balancer.times());
  return absl::OkStatus();
}

int64_t SyncPoint::ScheduleNext(const v1::RankReport& leader) {
  since_previous_ = {};
  previous_step_ = state_.steps();
  check_is_due_ = leader.wants_check();
  copy_is_due_ = leader.wants_copy();
  if (someone_has_notice_) return previous_step_;
  int64_t next =
      std::min(previous_step_ + leader.steps_to_next(), workload_.schedule.total_steps());
  for (const int64_t interval :
       {workload_.spec.checkpoint().every_steps(), evaluator_.StepsBetweenValidations()}) {
    if (interval > 0) next = std::min(next, RoundUp(previous_step_ + 1, interval));
  }
  return next;
}

}  // namespace ddp::engine
