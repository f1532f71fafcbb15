#include "worker/engine/train/engine_state.h"

#include <cmath>

#include "common/base/text.h"
#include "worker/engine/train/checkpoint.h"

namespace ddp::engine {

bool EngineState::IsFinished() const {
  return steps() == workload_.schedule.total_steps() ||
         ShouldStop(progress_.validations, workload_.spec.evaluation());
}

runtime::ShardMap EngineState::Owners() const {
  const ShardingPlan& sharding = executor_.sharding();
  runtime::ShardMap owners(sharding.ranks());
  for (int rank = 0; rank < sharding.ranks(); ++rank)
    owners[rank] = InBytes(sharding.ShardOf(rank).OwnedValues());
  return owners;
}

absl::StatusOr<std::vector<float>> EngineState::GatherValues(int64_t count, bool everywhere) {
  if (executor_.sharding().is_whole()) return executor_.state().ReadValues(count);
  runtime::ShardMap needs(executor_.sharding().ranks());
  std::fill_n(needs.begin(), everywhere ? needs.size() : 1,
              Common(ShardedRanges(), InBytes({{0, count}})));
  std::vector<float> values =
      executor_.state().InitialValues(everywhere || session_.rank() == 0 ? count : 0);
  DDP_RETURN_IF_ERROR(runtime::Redistribute(
      session_.group(), Owners(), needs, std::bind_front(&EngineState::ReadShard, this),
      [&](Range range) {
        return std::as_writable_bytes(std::span(values)).subspan(range.first, range.size());
      }));
  return values;
}

std::shared_ptr<const TrainingState> EngineState::WithValues(std::vector<float> values) const {
  const auto whole = std::make_shared<TrainingState>(progress_);
  whole->values = std::move(values);
  return whole;
}

void EngineState::SaveCheckpoint(const std::shared_ptr<const TrainingState>& whole) {
  session_.SaveCheckpoint(EncodeState(workload_, whole, fingerprint()),
                          RankCheckpoints(workload_, whole));
}

absl::Status EngineState::BeginCheckpointInShards(runtime::ShardCheckpointWriter& writer) {
  const runtime::ShardMap owners = Owners();
  std::vector<Range> ranges = Common(owners[session_.rank()], ShardedRanges());
  for (int rank = 0; rank < session_.rank(); ++rank) ranges = Without(ranges, owners[rank]);
  const runtime::StateShard own(ranges);
  for (const Range range : ranges) DDP_RETURN_IF_ERROR(ReadShard(range, own.At(range)));
  for (const Parameter& parameter : workload_.model.parameters()) {
    const Range place = {parameter.offset, parameter.offset + Volume(parameter.shape)};
    for (const Range range : Common(InBytes({place}), ranges)) {
      const auto* values = reinterpret_cast<const float*>(own.At(range).data());
      DDP_RETURN_IF_ERROR(CheckFinite(parameter, {values, range.size() / sizeof(float)}));
    }
  }
  const std::shared_ptr<const TrainingState> rest = WithValues({});
  runtime::SavedState manifest = EncodeState(workload_, rest, fingerprint());
  DescribeLayout(workload_.model, manifest.header);
  return writer.Begin(own, std::move(manifest), RankCheckpoints(workload_, rest));
}

absl::Status EngineState::CheckFinite(const Parameter& parameter,
                                      std::span<const float> values) const {
  if (std::ranges::all_of(values, [](float x) { return std::isfinite(x); }))
    return absl::OkStatus();
  return Diverged(
      absl::StrCat(Quoted(parameter.name), " holds NaN or infinity after step ", steps()),
      steps() - 1);
}

// A rank that never saw a state verified falls behind all that did.
void EngineState::RollBack() {
  verified_ == nullptr ? Become(InitialState(), 0) : Become(*verified_, rollbacks_ + 1);
}

v1::StateOffer EngineState::Offer() const {
  v1::StateOffer offer;
  if (steps() == 0 && rollbacks_ == 0) return offer;  // Every rank has that much.
  v1::StateVersion& version = *offer.mutable_version();
  version.set_rollbacks(rollbacks_);
  version.set_step(steps());
  version.set_phase(std::ssize(progress_.validations));
  for (const Range range : executor_.state().Has()) {
    v1::StateOffer::ByteRange& shard = *offer.add_shards();
    shard.set_first(range.first);
    shard.set_end(range.end);
  }
  return offer;
}

absl::Status EngineState::Restart(const runtime::SavedState* checkpoint) {
  if (checkpoint != nullptr) {
    DDP_ASSIGN_OR_RETURN(TrainingState saved, DecodeState(workload_, *checkpoint, fingerprint(),
                                                          !checkpoint->header.is_manifest()));
    Become(std::move(saved), 0);
  } else if (Offer().has_version()) {
    Become(InitialState(), 0);
  }
  return absl::OkStatus();
}

absl::StatusOr<runtime::SavedState> EngineState::SaveReplicated() {
  return EncodeState(workload_, WithValues({}), fingerprint());
}

// Frozen weights never change, so no rank needs them from another.
std::vector<Range> EngineState::ShardedRanges() const {
  const Model& model = workload_.model;
  return InBytes(
      Merged({{0, model.trained_size()}, {std::ssize(model.weights()), workload_.state_size()}}));
}

absl::Status EngineState::Adopt(Delivery delivery) {
  if (delivery.replicated) {
    DDP_ASSIGN_OR_RETURN(progress_,
                         DecodeState(workload_, *delivery.replicated, fingerprint(), false));
  }
  if (!delivery.shard.empty()) executor_.state().Set(std::move(delivery.shard));
  rollbacks_ = delivery.version.rollbacks();
  return absl::OkStatus();
}

TrainingState EngineState::InitialState() const {
  return {executor_.state().InitialValues(workload_.state_size())};
}

void EngineState::Become(TrainingState whole, int64_t rollbacks) {
  executor_.state().Set(runtime::StateShard(std::exchange(whole.values, {})));
  progress_ = std::move(whole);
  rollbacks_ = rollbacks;
}

}  // namespace ddp::engine
