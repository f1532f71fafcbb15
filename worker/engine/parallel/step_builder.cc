#include <algorithm>

#include "worker/engine/graph/memory_plan.h"
#include "worker/engine/parallel/command_list_builder.h"

namespace ddp::engine {

CommandListBuilder::CommandListBuilder(const StepRecipe& recipe)
    : recipe_(recipe),
      overlaps_(recipe.buckets.size() > 1),
      sums_size_(recipe.buckets[0].end),
      leaves_(recipe.split.pieces()),
      list_{.feed = recipe.feed, .end = recipe.scratch} {
  for (int rank = 0; rank < world_size(); ++rank) {
    if (!ShareOf(rank).empty()) busy_ranks_.push_back(rank);
  }
}

CommandList CommandListBuilder::Build() && {
  if (const Exchange& weights = recipe_.traffic.weights;
      !weights.sends.empty() || !weights.receives.empty())
    start_ = {{.command = Append(kMainStream, weights, {})}};
  const std::vector<Roots> by_part =
      recipe_.pipeline ? std::vector<Roots>(1, ComputeAsStage()) : ComputeOwnShare();
  list_.sums = by_part[0].empty() ? Allocate(sums_size_) : by_part[0][0].sum.address;
  list_.stats = list_.sums + sums_size_ - kStatsSize;
  std::vector<Partial> complete;
  for (size_t index = 0; index < by_part.size(); ++index) {
    const Range part = recipe_.buckets[index];
    const std::vector<Partial> roots = SumAcrossStreams(by_part[index], part);
    if (world_size() > 1) {
      complete.push_back(SumAcrossRanks(roots, part, list_.sums));
    } else if (!roots.empty()) {
      complete.push_back(roots[0]);
    }
  }
  Conclude(complete);
  return std::move(list_);
}

// Streams take contiguous runs of micro-batches, as ranks do. Returns, for each part, the roots
// that the streams are left with.
std::vector<CommandListBuilder::Roots> CommandListBuilder::ComputeOwnShare() {
  const Range share = ShareOf(recipe_.rank);
  std::vector<Roots> roots(recipe_.buckets.size());
  for (int index = 0; index < std::min<int64_t>(recipe_.streams, share.size()); ++index) {
    const std::vector<Fold> folds =
        ComputeRun(index + (overlaps_ ? 1 : 0), EvenShare(share, recipe_.streams, index));
    for (size_t part = 0; part < folds.size(); ++part)
      roots[part].insert(roots[part].end(), folds[part].roots().begin(), folds[part].roots().end());
  }
  return roots;
}

std::vector<CommandListBuilder::Fold> CommandListBuilder::ComputeRun(int stream, Range run) {
  const Address workspace = Allocate(LargestWorkspace());
  std::vector<Fold> folds(recipe_.buckets.size(), Fold(leaves_));
  spare_sums_.clear();
  for (int64_t piece = run.first; piece < run.end; ++piece) {
    RunProgram compute = RunFor(piece);
    compute.workspace = workspace;
    compute.sums = TakeSums();
    for (size_t part = 0; part < folds.size(); ++part) {
      compute.part = recipe_.buckets[part];
      const int command =
          Append(stream, compute, piece == run.first ? start_ : std::vector<Partial>());
      folds[part].Push({{piece, piece + 1}, {compute.sums, command}},
                       [&](Partial left, Partial right) {
                         if (part == 0) spare_sums_.push_back(right.address);
                         return Add(left, right, recipe_.buckets[part], stream);
                       });
    }
  }
  return folds;
}

RunProgram CommandListBuilder::RunFor(int64_t piece) const {
  const Range samples = recipe_.split.SamplesOf(piece);
  return {.program = recipe_.programs.at(samples.size()),
          .first_sample = samples.first - recipe_.split.SamplesOf(ShareOf(recipe_.rank)).first,
          .piece = static_cast<uint32_t>(piece),
          .weights = recipe_.weights};
}

Address CommandListBuilder::TakeSums() {
  if (spare_sums_.empty()) return Allocate(sums_size_);
  const Address sums = spare_sums_.back();
  spare_sums_.pop_back();
  return sums;
}

std::vector<CommandListBuilder::Partial> CommandListBuilder::SumAcrossStreams(const Roots& roots,
                                                                              Range part) {
  const auto add = [&](Partial left, Partial right) {
    return Add(left, right, part, overlaps_ ? kMainStream : list_.commands[left.command].stream);
  };
  Fold fold(leaves_);
  for (const Fold::Root& root : roots) fold.Push(root, add);
  std::vector<Partial> sums;
  for (const Fold::Root& root : fold.roots()) {
    if (sums.empty() || recipe_.reduction == Reduction::kExact) {
      sums.push_back(root.sum);
    } else {
      sums[0] = add(sums[0], root.sum);
    }
  }
  return sums;
}

CommandListBuilder::Partial CommandListBuilder::Add(Partial left, Partial right, Range part,
                                                    int stream) {
  const AddVectors sum = {left.address + part.first, left.address + part.first,
                          right.address + part.first, part.size()};
  return {left.address, Append(stream, sum, {left, right})};
}

// What `rank` contributes to the tree across ranks. Without exactness, its leaves are the ranks
// that have a share: the tree cannot join across a gap.
std::vector<Range> CommandListBuilder::SubtreesOf(int rank) const {
  if (recipe_.reduction == Reduction::kExact) return runtime::RootsOf(ShareOf(rank), leaves_);
  if (ShareOf(rank).empty()) return {};
  const int64_t leaf =
      std::lower_bound(busy_ranks_.begin(), busy_ranks_.end(), rank) - busy_ranks_.begin();
  return {{leaf, leaf + 1}};
}

// Each rank finishes the tree for one slice of `part`. Unless that is all that it needs, an
// all-gather of the results follows.
CommandListBuilder::Partial CommandListBuilder::SumAcrossRanks(const std::vector<Partial>& roots,
                                                               Range part, Address total) {
  if (recipe_.reduction == Reduction::kAllReduce)
    return {total,
            Append(kMainStream, AllReduce{total + part.first, part.size(), !roots.empty()}, roots)};
  if (!recipe_.slices.empty()) {
    const Range stats = {sums_size_ - kStatsSize, sums_size_};
    return {total, SumSlices(
                       roots,
                       [&](int rank) {
                         return std::vector{recipe_.slices[rank], stats};
                       },
                       total)};
  }
  if (SwapsWhole(part))
    return {total, SumSlices(
                       roots, [&](int) { return std::vector{part}; }, total)};

  const int64_t size = recipe_.sum_window > 0 ? recipe_.sum_window * world_size() : part.size();
  const Address inbox = list_.end;
  int last = -1;
  for (int64_t index = 0; index * size < part.size(); ++index) {
    const Address end = std::exchange(list_.end, inbox);  // Every window uses the same memory.
    last = SumAndGather(roots, Piece(part, size, index), total);
    list_.end = std::max(list_.end, end);
  }
  return {total, last};
}

// Two ranks with one root each can both add everything: the same traffic, and one wait fewer.
bool CommandListBuilder::SwapsWhole(Range part) const {
  return world_size() == 2 && part.size() <= recipe_.sum_window && SubtreesOf(0).size() == 1 &&
         SubtreesOf(1).size() == 1;
}

int CommandListBuilder::SumAndGather(const std::vector<Partial>& roots, Range window,
                                     Address total) {
  SumSlices(
      roots, [&](int rank) { return std::vector{SliceOf(window, rank)}; }, total);
  const Range mine = SliceOf(window, recipe_.rank);
  Exchange gather;
  for (int peer = 0; peer < world_size(); ++peer) {
    if (peer == recipe_.rank) continue;
    const Range theirs = SliceOf(window, peer);
    Include(gather.sends, peer, total + mine.first, mine.size());
    Include(gather.receives, peer, total + theirs.first, theirs.size());
  }
  return Append(kMainStream, std::move(gather), {});
}

// An all-to-all of the roots' slices, and the additions. Returns the last command.
int CommandListBuilder::SumSlices(const std::vector<Partial>& roots,
                                  const std::function<std::vector<Range>(int)>& slices_of,
                                  Address total) {
  const std::vector<Range> mine = slices_of(recipe_.rank);
  std::vector<Roots> pieces(mine.size());
  Exchange scatter;
  for (int peer = 0; peer < world_size(); ++peer) {
    const std::vector<Range> subtrees = SubtreesOf(peer);
    for (size_t slice = 0; slice < mine.size(); ++slice) {
      for (size_t i = 0; i < subtrees.size(); ++i) {
        if (peer == recipe_.rank) {
          pieces[slice].push_back({subtrees[i], {roots[i].address + mine[slice].first}});
          continue;
        }
        const Address place = roots.empty() && pieces[slice].empty() ? total + mine[slice].first
                                                                     : Allocate(mine[slice].size());
        pieces[slice].push_back({subtrees[i], {place}});
        Include(scatter.receives, peer, place, mine[slice].size());
      }
    }
    if (peer == recipe_.rank) continue;
    for (const Range theirs : slices_of(peer)) {
      for (const Partial& root : roots)
        Include(scatter.sends, peer, root.address + theirs.first, theirs.size());
    }
  }

  int last = Append(kMainStream, std::move(scatter), roots);
  for (size_t slice = 0; slice < mine.size(); ++slice) {
    if (mine[slice].empty()) continue;
    const Address home = total + mine[slice].first;
    Fold fold(pieces[slice].back().covers.end);
    for (const Fold::Root& piece : pieces[slice]) {
      fold.Push(piece, [&](Partial left, Partial right) {
        // One of the pieces lies at `home`, and every sum that includes it stays there.
        const Address out = right.address == home ? home : left.address;
        last = Append(kMainStream, AddVectors{out, left.address, right.address, mine[slice].size()},
                      {});
        return Partial{out};
      });
    }
  }
  return last;
}

Range CommandListBuilder::SliceOf(Range part, int rank) const {
  const Range blocks = EvenShare({0, DivideUp(part.size(), kAlignment)}, world_size(), rank);
  return {std::min(part.first + blocks.first * kAlignment, part.end),
          std::min(part.first + blocks.end * kAlignment, part.end)};
}

void CommandListBuilder::Include(std::vector<Transfer>& transfers, int rank, Address data,
                                 int64_t count) const {
  if (count > 0) transfers.push_back({recipe_.first_rank + rank, data, count});
}

// The update needs the BatchStats, and the norm of a gradient that may lie on several ranks.
void CommandListBuilder::Conclude(const std::vector<Partial>& complete) {
  const ShardTraffic& traffic = recipe_.traffic;
  Exchange stats;
  for (const int peer : traffic.stats_to) stats.sends.push_back({peer, list_.stats, kStatsSize});
  if (traffic.stats_from) stats.receives.push_back({*traffic.stats_from, list_.stats, kStatsSize});
  if (traffic.stats_from || !traffic.stats_to.empty()) Append(kMainStream, stats, complete);
  if (!recipe_.update) return;

  Update update = *recipe_.update;
  update.sums += list_.sums;
  update.rule.samples = static_cast<float>(recipe_.split.samples);
  if (traffic.chunks > 0) {
    const Address first = Allocate(traffic.chunks);
    update.squares = {first, first + traffic.chunks};
    for (const SquareSums& own : traffic.own_squares)
      Append(kMainStream, SquareSums{update.sums, first + own.squares, own.chunks}, complete);
    Exchange squares = traffic.squares;
    for (auto* transfers : {&squares.sends, &squares.receives}) {
      for (Transfer& transfer : *transfers) transfer.data += first;
    }
    Append(kMainStream, squares, {});
  }
  Append(kMainStream, update, complete);
}

int64_t CommandListBuilder::LargestWorkspace() const {
  int64_t floats = 0;
  for (const auto& [size, program] : recipe_.programs)
    floats = std::max(floats, program->workspace_floats());
  return floats;
}

Address CommandListBuilder::Allocate(int64_t floats) {
  return std::exchange(list_.end, list_.end + RoundUp(floats, kAlignment));
}

int CommandListBuilder::Append(int stream, Command::Work work, const std::vector<Partial>& inputs) {
  Command command = {.stream = stream, .work = std::move(work)};
  for (const Partial& input : inputs) {
    if (list_.commands[input.command].stream != stream) command.after.push_back(input.command);
  }
  list_.commands.push_back(std::move(command));
  return static_cast<int>(list_.commands.size()) - 1;
}

CommandList BuildStep(const StepRecipe& recipe) { return CommandListBuilder(recipe).Build(); }

}  // namespace ddp::engine
