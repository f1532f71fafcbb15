#include "worker/engine/parallel/sharding_plan.h"

#include "worker/engine/graph/memory_plan.h"
#include "worker/engine/parallel/stage_choice.h"

namespace ddp::engine {
namespace {

Range Padded(const Parameter& parameter) {
  return {parameter.offset, RoundUp(parameter.range().end, kAlignment)};
}

// Returns its address.
FloatPtr Append(std::vector<PlacedRange>& spans, Range values, FloatPtr& end) {
  if (!spans.empty() && spans.back().values.end == values.first &&
      spans.back().address + spans.back().values.size() == end) {
    spans.back().values.end = values.end;
  } else {
    spans.push_back({values, end});
  }
  return std::exchange(end, end + values.size());
}

std::optional<FloatPtr> AddressIn(const std::vector<PlacedRange>& spans, int64_t value) {
  for (const PlacedRange& span : spans) {
    if (span.values.contains(value)) return span.address + (value - span.values.first);
  }
  return std::nullopt;
}

// The weights that `owner` updates and `reader` reads, at the addresses of `side`.
void AddSharedWeights(const RankShard& owner, const RankShard& reader, const RankShard& side,
                      int peer, std::vector<Transfer>& transfers) {
  for (const PlacedRange& owned : owner.owned) {
    for (const PlacedRange& read : reader.weights) {
      for (const Range both : Common({owned.values}, {read.values}))
        transfers.push_back(TransferOf(peer, *AddressIn(side.weights, both.first), both.size()));
    }
  }
}

}  // namespace

std::vector<Range> RankShard::OwnedValues() const {
  std::vector<Range> ranges;
  ranges.reserve(owned.size());
  for (const PlacedRange& span : owned) ranges.push_back(span.values);
  return Merged(ranges);
}

std::string Strategy::Name() const {
  constexpr const char* kNames[] = {"ddp", "sharded ddp", "data_parallel", "model_parallel"};
  return kNames[kind];
}

absl::StatusOr<ShardingPlan> ShardingPlan::Make(const Workload& workload, Strategy strategy,
                                                int ranks, int64_t micro_batch) {
  return Catching([&] {
    ShardingPlan sharding;
    sharding.workload_ = &workload;
    sharding.ranks_ = ranks;
    sharding.micro_batch_ = micro_batch;
    if (strategy.kind == Strategy::kModelParallel) {
      strategy.stages = std::min(strategy.stages, ranks);
      sharding.owners_ = ChooseStages(workload, micro_batch, strategy.by_memory, strategy.stages);
      if (strategy.stages == 1) strategy = {};
    }
    sharding.strategy_ = ranks == 1 ? Strategy() : strategy;
    if (sharding.is_staged()) return sharding.HoldStages(), sharding;

    const int64_t chunks = workload.update.chunks ? std::ssize(*workload.update.chunks) : 0;
    std::vector<Range> runs = {{0, chunks}};
    if (!sharding.is_whole()) runs.resize(ranks, {chunks, chunks});
    for (int rank = 0; sharding.strategy_.kind == Strategy::kSharded && rank < ranks; ++rank) {
      // Chunks differ in size, so the cuts go by where they lie.
      const auto cut = [&](int64_t at) {
        const std::vector<UpdateChunk>& all = *workload.update.chunks;
        return std::partition_point(all.begin(), all.end(),
                                    [&](const UpdateChunk& chunk) { return chunk.offset < at; }) -
               all.begin();
      };
      const Range share = EvenShare({0, workload.model.trained_size()}, ranks, rank);
      runs[rank] = {cut(share.first), cut(share.end)};
    }
    sharding.HoldSlices(runs);
    return sharding;
  });
}

void ShardingPlan::HoldSlices(const std::vector<Range>& chunk_runs) {
  const Model& model = workload_->model;
  const Chunks& chunks = workload_->update.chunks;
  const auto start = [&](int64_t chunk) {
    return chunks && chunk < std::ssize(*chunks) ? (*chunks)[chunk].offset : model.trained_size();
  };
  for (const Range run : chunk_runs) {
    RankShard& shard = shards_.emplace_back();
    Append(shard.weights, {0, std::ssize(model.weights())}, shard.end);
    shard.gradient_size = model.trained_size();
    if (!run.empty())
      Own(shard, {{{start(run.first), start(run.end)}, FloatPtr() + start(run.first)}});
  }
}

void ShardingPlan::HoldStages() {
  const std::vector<Parameter>& parameters = workload_->model.parameters();
  std::map<int64_t, std::set<int>> readers;
  for (const auto& [phase, data] : workload_->data) {
    for (const int64_t batch : workload_->BatchSizes(phase)) {
      for (const int64_t size : {std::min(batch, micro_batch_), batch % micro_batch_}) {
        if (size == 0 || graphs_.contains({phase, size})) continue;
        const StagedGraph& graph =
            graphs_.try_emplace({phase, size}, Must(workload_->GraphFor(phase, size)), owners_)
                .first->second;
        for (auto& [offset, stages] : graph.Readers()) readers[offset].merge(stages);
      }
    }
  }
  shards_.resize(strategy_.stages + 1);
  for (int stage = 0; stage < strategy_.stages; ++stage) {
    RankShard& shard = shards_[stage];
    const auto is_own = [&](const Parameter& each) {
      return !each.frozen && owners_.at(each.offset) == stage;
    };
    for (const Parameter& parameter : parameters) {
      if (is_own(parameter)) Append(shard.weights, Padded(parameter), shard.end);
    }
    const std::vector<PlacedRange> own = shard.weights;
    shard.gradient_size = shard.end - FloatPtr();
    for (const Parameter& parameter : parameters) {
      if (!is_own(parameter) && readers[parameter.offset].contains(stage))
        Append(shard.weights, Padded(parameter), shard.end);
    }
    if (!own.empty()) Own(shard, own);
  }
}

// `weights` lie one after another.
void ShardingPlan::Own(RankShard& shard, const std::vector<PlacedRange>& weights) const {
  const Model& model = workload_->model;
  const FloatPtr first = weights[0].address;
  const int64_t size = weights.back().address + weights.back().values.size() - first;
  Update update = workload_->update;
  update.weights = update.sums = first;
  update.first_moment = shard.end;
  update.second_moment = shard.end + size;
  shard.owned = weights;
  for (int slot = 0; slot < workload_->slots; ++slot) {
    const int64_t start = std::ssize(model.weights()) + slot * model.trained_size();
    for (const PlacedRange& span : weights) {
      shard.owned.push_back({{start + span.values.first, start + span.values.end}, shard.end});
      shard.end = shard.end + span.values.size();
    }
  }
  shard.optimizer_size = workload_->slots * size;
  auto chunks = std::make_shared<std::vector<UpdateChunk>>();
  for (int64_t number = 0; number < std::ssize(*update.chunks); ++number) {
    const UpdateChunk& chunk = (*update.chunks)[number];
    const std::optional<FloatPtr> address = AddressIn(weights, chunk.offset);
    if (!address) continue;
    chunks->emplace_back(chunk).offset = *address - first;
    shard.chunks.push_back({number, number + 1});
  }
  shard.chunks = Merged(shard.chunks);
  update.chunks = std::move(chunks);
  shard.update = update;
}

std::vector<std::string> ShardingPlan::StageStarts() const {
  std::vector<std::string> names(is_staged() ? strategy_.stages : 0);
  for (const Parameter& parameter : workload_->model.parameters()) {
    if (is_staged() && names[owners_.at(parameter.offset)].empty())
      names[owners_.at(parameter.offset)] = parameter.name;
  }
  return names;
}

absl::StatusOr<std::pair<Graph, Ports>> ShardingPlan::GraphFor(int rank, Phase phase,
                                                               int64_t samples) const {
  if (!is_staged()) {
    DDP_ASSIGN_OR_RETURN(Graph graph, workload_->GraphFor(phase, samples));
    return std::pair(std::move(graph), Ports());
  }
  const RankShard& shard = ShardOf(rank);
  std::map<int64_t, int64_t> places;
  for (const Parameter& parameter : workload_->model.parameters()) {
    if (const auto address = AddressIn(shard.weights, parameter.offset))
      places[parameter.offset] = *address - FloatPtr();
  }
  return Catching([&] {
    return graphs_.at({phase, samples})
        .Cut(StageOf(rank), places, phase == Phase::kTrain ? shard.gradient_size : 0);
  });
}

StepRecipe ShardingPlan::RecipeFor(int rank, Phase phase, int64_t batch,
                                   const std::vector<double>& costs) const {
  const bool trains = phase == Phase::kTrain;
  StepRecipe recipe = {
      .split = {batch, micro_batch_}, .rank = rank, .traffic = TrafficFor(rank, phase)};
  if (trains) recipe.update = ShardOf(rank).update;
  if (!is_staged()) {
    recipe.shares = recipe.split.ShareOut(costs);
    for (int other = 0; trains && !is_whole() && other < ranks_; ++other)
      recipe.slices.push_back(ShardOf(other).owned.empty() ? Range()
                                                           : ShardOf(other).owned[0].values);
    return recipe;
  }
  const int stage = StageOf(rank);
  const bool idle = stage == strategy_.stages;
  recipe.rank = idle ? 0 : rank % replicas();
  recipe.first_rank = rank - recipe.rank;
  recipe.shares =
      idle ? std::vector<Range>(1) : recipe.split.ShareOut(std::vector<double>(replicas(), 1));
  recipe.pipeline = {rank - replicas(), rank + replicas(), strategy_.stages - 1 - stage, trains};
  const int source = graphs_.at({phase, std::min(batch, micro_batch_)}).stats_stage() * replicas() +
                     rank % replicas();
  if (rank != source) recipe.traffic.stats_from = source;
  for (int other = rank % replicas(); rank == source && other < ranks_; other += replicas()) {
    if (other != rank) recipe.traffic.stats_to.push_back(other);
  }
  if (idle) recipe.pipeline.reset();
  return recipe;
}

ShardTraffic ShardingPlan::TrafficFor(int rank, Phase phase) const {
  ShardTraffic traffic;
  if (is_whole()) return traffic;
  const RankShard& own = ShardOf(rank);
  const int64_t all_chunks = std::ssize(*workload_->update.chunks);
  if (phase == Phase::kTrain && own.update && own.update->rule.largest_norm > 0 &&
      std::ssize(*own.update->chunks) < all_chunks) {
    traffic.chunks = all_chunks;
    auto next = own.update->chunks->begin();
    for (const Range run : own.chunks) {
      traffic.own_squares.push_back(
          {{},
           FloatPtr() + run.first,
           std::make_shared<std::vector<UpdateChunk>>(next, next + run.size())});
      next += run.size();
    }
  }
  // A stage deals with the other stages of its own pipeline.
  const int stride = is_staged() ? replicas() : 1;
  for (int peer = rank % stride; peer < ranks_; peer += stride) {
    if (peer == rank) continue;
    const RankShard& theirs = ShardOf(peer);
    AddSharedWeights(own, theirs, own, peer, traffic.weights.sends);
    AddSharedWeights(theirs, own, own, peer, traffic.weights.receives);
    if (traffic.chunks == 0 || !theirs.update) continue;
    for (const Range run : own.chunks)
      traffic.squares.sends.push_back(TransferOf(peer, FloatPtr() + run.first, run.size()));
    for (const Range run : theirs.chunks)
      traffic.squares.receives.push_back(TransferOf(peer, FloatPtr() + run.first, run.size()));
  }
  return traffic;
}

}  // namespace ddp::engine
