#include "worker/engine/parallel/step_builder.h"

#include "worker/engine/parallel/pipeline_schedule.h"
#include "worker/runtime/comm/reduce_plan.h"

namespace ddp::engine {
namespace {

class StepBuilder {
 public:
  explicit StepBuilder(const StepRecipe& recipe)
      : recipe_(recipe),
        writer_(recipe),
        list_(writer_.list()),
        overlaps_(recipe.buckets.size() > 1) {}

  CommandList Build() && {
    if (const Exchange& weights = recipe_.traffic.weights;
        !weights.sends.empty() || !weights.receives.empty())
      start_ = {{.command = writer_.Append(kMainStream, weights)}};
    const std::vector<Roots> by_bucket =
        recipe_.pipeline ? std::vector<Roots>(1, WritePipelineStage(writer_, *recipe_.pipeline))
                         : ComputeOwnShare();
    list_.sums = by_bucket[0].empty() ? writer_.Allocate<float>(recipe_.sums_size())
                                      : by_bucket[0][0].sum.sums;
    list_.stats = list_.sums + (recipe_.sums_size() - kStatsSize);
    std::vector<Partial> complete;
    for (size_t index = 0; index < by_bucket.size(); ++index) {
      const Range bucket = recipe_.buckets[index];
      const std::vector<Partial> roots = SumAcrossStreams(by_bucket[index], bucket);
      if (recipe_.shares.size() > 1) {
        complete.push_back({list_.sums, SumAcrossRanks(roots, bucket)});
      } else if (!roots.empty()) {
        complete.push_back(roots[0]);
      }
    }
    ShareStats(complete);
    if (recipe_.update) UpdateWeights(*recipe_.update, complete);
    return std::move(list_);
  }

 private:
  using Partial = CommandWriter::Partial;
  using Fold = CommandWriter::Fold;
  using Roots = CommandWriter::Roots;
  using ReducePlan = runtime::ReducePlan;

  static constexpr int kMainStream = CommandWriter::kMainStream;

  // Streams take contiguous runs of micro-batches, as ranks do. Returns, for each bucket, the roots
  // that the streams are left with.
  std::vector<Roots> ComputeOwnShare() {
    const Range share = recipe_.own_share();
    if (recipe_.packs_weights && share.size() > 1) Pack(writer_.RunFor(share.first).program);
    std::vector<Roots> roots(recipe_.buckets.size());
    for (int index = 0; index < std::min<int64_t>(recipe_.streams, share.size()); ++index) {
      const std::vector<Fold> folds =
          ComputeRun(index + (overlaps_ ? 1 : 0), EvenShare(share, recipe_.streams, index));
      for (size_t bucket = 0; bucket < folds.size(); ++bucket)
        std::ranges::copy(folds[bucket].roots(), std::back_inserter(roots[bucket]));
    }
    return roots;
  }

  void Pack(const Program* program) {
    if (program->packed_bytes() == 0) return;
    packing_ = {program, recipe_.weights, writer_.Allocate<std::byte>(program->packed_bytes()), 0,
                recipe_.streams};
    const std::vector<Partial> weights = std::exchange(start_, {});
    for (PackWeights pack = packing_; pack.part < pack.parts; ++pack.part)
      start_.push_back({.command = writer_.Append(pack.part, pack, weights)});
  }

  std::vector<Fold> ComputeRun(int stream, Range run) {
    const Address workspace = writer_.AllocateWorkspace();
    std::vector<Fold> folds(recipe_.buckets.size(), Fold(recipe_.split.micro_batches()));
    for (int64_t number = run.first; number < run.end; ++number) {
      RunProgram compute = writer_.RunFor(number);
      compute.workspace = workspace;
      if (compute.program == packing_.program) compute.packed = packing_.packed;
      compute.sums = writer_.TakeSums(stream);
      for (size_t index = 0; index < folds.size(); ++index) {
        compute.bucket = recipe_.buckets[index];
        const int command =
            writer_.Append(stream, compute, number == run.first ? start_ : std::vector<Partial>());
        folds[index].Push(
            {{number, number + 1}, {compute.sums, command}}, [&](Partial left, Partial right) {
              if (index == 0) writer_.ReleaseSums(stream, right.sums);
              if (!recipe_.adds_to_siblings)
                return writer_.Add(left, right, compute.bucket, stream);
              std::get<RunProgram>(list_.commands[command].work).siblings.push_back(left.sums);
              return Partial{left.sums, command};
            });
      }
    }
    return folds;
  }

  std::vector<Partial> SumAcrossStreams(const Roots& roots, Range bucket) {
    // Threads share these additions. On a GPU, one kernel already has the whole device.
    const bool shared = recipe_.sum_window > 0 && !overlaps_;
    std::vector<std::pair<Partial, Partial>> pairs;
    const auto add = [&](Partial left, Partial right) {
      if (shared) return pairs.emplace_back(left, right).first;
      const int stream = overlaps_ ? kMainStream : list_.commands[left.command].stream;
      return writer_.Add(left, right, bucket, stream);
    };
    Fold fold(recipe_.split.micro_batches());
    for (const Fold::Root& root : roots) fold.Push(root, add);
    std::vector<Partial> sums;
    for (const Fold::Root& root : fold.roots()) {
      if (sums.empty() || recipe_.reduction == Reduction::kExact) {
        sums.push_back(root.sum);
      } else {
        sums[0] = add(sums[0], root.sum);
      }
    }
    if (pairs.empty()) return sums;
    const int done = AddInSlices(pairs, bucket);
    for (Partial& sum : sums) {
      if (std::ranges::any_of(pairs, [&](const auto& pair) { return pair.first.sums == sum.sums; }))
        sum.command = done;
    }
    return sums;
  }

  // Each stream makes all the additions in its own slice. Returns a command that follows them all.
  int AddInSlices(const std::vector<std::pair<Partial, Partial>>& pairs, Range bucket) {
    const int64_t size = RoundUp(DivideUp(bucket.size(), recipe_.streams), kAlignment);
    std::vector<Partial> slices(DivideUp(bucket.size(), size));
    for (int stream = 0; stream < std::ssize(slices); ++stream) {
      for (const auto& [left, right] : pairs)
        slices[stream] = writer_.Add(left, right, Piece(bucket, size, stream), stream);
    }
    return writer_.Append(kMainStream, AddVectors{}, slices);
  }

  ReducePlan PlanSum(Range bucket) const {
    const runtime::Subtrees subtrees = recipe_.reduction == Reduction::kExact
                                           ? runtime::ExactSubtrees(recipe_.shares)
                                           : runtime::OneSubtreeEach(recipe_.shares);
    const runtime::ReduceTuning tuning = {recipe_.sum_window, kAlignment, recipe_.hosts};
    if (recipe_.slices.empty())
      return runtime::PlanAllReduce(subtrees, recipe_.rank, bucket, tuning);
    std::vector<std::vector<Range>> slices;
    for (const Range slice : recipe_.slices)
      slices.push_back({slice, {recipe_.sums_size() - kStatsSize, recipe_.sums_size()}});
    return runtime::PlanReduceScatter(subtrees, recipe_.rank, slices, tuning);
  }

  // Turns the ReducePlan into commands, and returns the last one.
  int SumAcrossRanks(const std::vector<Partial>& roots, Range bucket) {
    if (recipe_.reduction == Reduction::kAllReduce) {
      return writer_.Append(
          kMainStream, AllReduce{list_.sums + bucket.first, bucket.size(), !roots.empty()}, roots);
    }
    const ReducePlan plan = PlanSum(bucket);
    const FloatPtr inbox = writer_.Allocate<float>(plan.inbox_size);
    const auto locate = [&](ReducePlan::Place place) {
      if (place.buffer == ReducePlan::kInbox) return inbox + place.offset;
      return (roots.empty() ? list_.sums : roots[place.buffer].sums) + place.offset;
    };
    const auto transfers = [&](const std::vector<ReducePlan::Transfer>& planned) {
      std::vector<Transfer> located;
      located.reserve(planned.size());
      for (const auto& [peer, at, count] : planned)
        located.push_back(TransferOf(recipe_.first_rank + peer, locate(at), count));
      return located;
    };
    int last = -1;
    for (const ReducePlan::Round& round : plan.rounds) {
      last =
          writer_.Append(kMainStream, Exchange{transfers(round.sends), transfers(round.receives)},
                         last < 0 ? roots : std::vector<Partial>());
      for (const auto& [out, left, right, count] : round.adds)
        last = writer_.Append(kMainStream,
                              AddVectors{locate(out), locate(left), locate(right), count});
    }
    return last;
  }

  // In a pipeline, only one stage computes the BatchStats.
  void ShareStats(const std::vector<Partial>& complete) {
    const ShardTraffic& traffic = recipe_.traffic;
    Exchange stats;
    for (const int peer : traffic.stats_to)
      stats.sends.push_back(TransferOf(peer, list_.stats, kStatsSize));
    if (traffic.stats_from)
      stats.receives.push_back(TransferOf(*traffic.stats_from, list_.stats, kStatsSize));
    if (traffic.stats_from || !traffic.stats_to.empty())
      writer_.Append(kMainStream, stats, complete);
  }

  // Clipping needs the norm of a gradient that may lie on several ranks.
  void UpdateWeights(Update update, const std::vector<Partial>& complete) {
    const ShardTraffic& traffic = recipe_.traffic;
    update.sums.bytes += list_.sums.bytes;
    update.rule.samples = static_cast<float>(recipe_.split.samples);
    if (traffic.chunks > 0) {
      update.squares = writer_.Allocate<float>(update.square_count = traffic.chunks);
      for (SquareSums own : traffic.own_squares) {
        own.sums = update.sums;
        own.squares.bytes += update.squares.bytes;
        writer_.Append(kMainStream, own, complete);
      }
      Exchange squares = traffic.squares;
      for (auto* transfers : {&squares.sends, &squares.receives}) {
        for (Transfer& transfer : *transfers) transfer.data.bytes += update.squares.bytes;
      }
      writer_.Append(kMainStream, squares);
    }
    writer_.Append(kMainStream, update, complete);
  }

  const StepRecipe& recipe_;
  CommandWriter writer_;
  CommandList& list_;
  const bool overlaps_;
  PackWeights packing_;
  std::vector<Partial> start_;  // What every stream waits for.
};

}  // namespace

CommandList BuildStep(const StepRecipe& recipe) { return StepBuilder(recipe).Build(); }

}  // namespace ddp::engine
