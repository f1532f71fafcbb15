#include "worker/train/step_script.h"

#include "worker/collective/sum_tree.h"
#include "worker/graph/memory_plan.h"

namespace ddp {
namespace {

constexpr int kMainStream = 0;

// A subtree's sum: where it is, and the command that completes it.
struct Partial {
  Address address = 0;
  int command = -1;
};

using Fold = TreeFold<Partial>;

class ScriptBuilder {
 public:
  explicit ScriptBuilder(const StepRecipe& recipe)
      : recipe_(recipe),
        staged_(recipe.parts.size() > 1),
        sums_size_(recipe.parts[0].end),
        leaves_(recipe.split.pieces()),
        script_{.feed = recipe.feed, .end = recipe.scratch} {}

  Script Build() && {
    const std::vector<Roots> by_stage = ComputeOwnShare();
    const Address total = by_stage[0].empty() ? Allocate(sums_size_) : by_stage[0][0].sum.address;
    std::vector<Partial> complete;
    for (size_t stage = 0; stage < by_stage.size(); ++stage) {
      const Range part = recipe_.parts[stage];
      const std::vector<Partial> roots = SumAcrossStreams(by_stage[stage], part);
      complete.push_back(world_size() == 1 ? roots[0] : SumAcrossRanks(roots, part, total));
    }
    if (std::optional<Update> update = recipe_.update) {
      update->sums = total;
      update->rule.samples = static_cast<float>(recipe_.split.samples);
      Append(kMainStream, *update, complete);
    }
    script_.sums = total;
    script_.totals = total + sums_size_ - kTotalsSize;
    return std::move(script_);
  }

 private:
  using Roots = std::vector<Fold::Root>;

  int world_size() const { return static_cast<int>(recipe_.shares.size()); }
  Range ShareOf(int rank) const { return recipe_.shares[rank]; }

  // Streams take contiguous runs of micro-batches, as ranks do. Returns, for each stage, the roots
  // that the streams are left with.
  std::vector<Roots> ComputeOwnShare() {
    const Range share = ShareOf(recipe_.rank);
    std::vector<Roots> roots(recipe_.parts.size());
    for (int index = 0; index < std::min<int64_t>(recipe_.streams, share.size()); ++index) {
      const std::vector<Fold> folds =
          ComputeRun(index + (staged_ ? 1 : 0), EvenShare(share, recipe_.streams, index));
      for (size_t stage = 0; stage < folds.size(); ++stage) {
        roots[stage].insert(roots[stage].end(), folds[stage].roots().begin(),
                            folds[stage].roots().end());
      }
    }
    return roots;
  }

  std::vector<Fold> ComputeRun(int stream, Range run) {
    const int64_t share_start = recipe_.split.SamplesOf(ShareOf(recipe_.rank)).first;
    RunProgram compute = {.weights = recipe_.weights, .workspace = Allocate(LargestWorkspace())};
    std::vector<Fold> folds(recipe_.parts.size(), Fold(leaves_));
    std::vector<Address> spare;
    for (int64_t piece = run.first; piece < run.end; ++piece) {
      if (spare.empty()) spare.push_back(Allocate(sums_size_));
      const Range samples = recipe_.split.SamplesOf(piece);
      compute.program = recipe_.programs.at(samples.size());
      compute.first_sample = samples.first - share_start;
      compute.piece = static_cast<uint32_t>(piece);
      compute.sums = spare.back();
      spare.pop_back();
      for (size_t stage = 0; stage < folds.size(); ++stage) {
        compute.part = recipe_.parts[stage];
        folds[stage].Push({{piece, piece + 1}, {compute.sums, Append(stream, compute, {})}},
                          [&](Partial left, Partial right) {
                            if (stage == 0) spare.push_back(right.address);
                            return Add(left, right, recipe_.parts[stage], stream);
                          });
      }
    }
    return folds;
  }

  std::vector<Partial> SumAcrossStreams(const Roots& roots, Range part) {
    const auto add = [&](Partial left, Partial right) {
      return Add(left, right, part, staged_ ? kMainStream : script_.commands[left.command].stream);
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

  Partial Add(Partial left, Partial right, Range part, int stream) {
    const AddVectors sum = {left.address + part.first, left.address + part.first,
                            right.address + part.first, part.size()};
    return {left.address, Append(stream, sum, {left, right})};
  }

  // What `rank` contributes to the tree across ranks. Without exactness, its leaves are the ranks.
  std::vector<Range> SubtreesOf(int rank) const {
    if (recipe_.reduction == Reduction::kExact) return RootsOf(ShareOf(rank), leaves_);
    return ShareOf(rank).empty() ? std::vector<Range>() : std::vector<Range>{{rank, rank + 1}};
  }

  // Each rank finishes the tree for one slice of `part`: an all-to-all of the roots' slices, the
  // additions, and an all-gather of the results into `total`.
  Partial SumAcrossRanks(const std::vector<Partial>& roots, Range part, Address total) {
    if (recipe_.reduction == Reduction::kAllReduce) {
      return {total, Append(kMainStream, AllReduce{total + part.first, part.size(), !roots.empty()},
                            roots)};
    }
    const Range mine = SliceOf(part, recipe_.rank);
    const Address home = total + mine.first;
    Exchange scatter;
    Exchange gather;
    Roots pieces;
    for (int peer = 0; peer < world_size(); ++peer) {
      const std::vector<Range> subtrees = SubtreesOf(peer);
      if (peer == recipe_.rank) {
        for (size_t i = 0; i < roots.size(); ++i)
          pieces.push_back({subtrees[i], {roots[i].address + mine.first}});
        continue;
      }
      const Range theirs = SliceOf(part, peer);
      for (const Partial& root : roots)
        Include(scatter.sends, {peer, root.address + theirs.first, theirs.size()});
      for (const Range subtree : subtrees) {
        const Address place = roots.empty() && pieces.empty() ? home : Allocate(mine.size());
        pieces.push_back({subtree, {place}});
        Include(scatter.receives, {peer, place, mine.size()});
      }
      Include(gather.sends, {peer, home, mine.size()});
      Include(gather.receives, {peer, total + theirs.first, theirs.size()});
    }

    Append(kMainStream, std::move(scatter), roots);
    Fold fold(pieces.back().covers.end);
    for (const Fold::Root& piece : pieces) {
      fold.Push(piece, [&](Partial left, Partial right) {
        // One of the pieces lies at `home`, and every sum that includes it stays there.
        const Address out = right.address == home ? home : left.address;
        if (!mine.empty())
          Append(kMainStream, AddVectors{out, left.address, right.address, mine.size()}, {});
        return Partial{out};
      });
    }
    return {total, Append(kMainStream, std::move(gather), {})};
  }

  Range SliceOf(Range part, int rank) const {
    const Range blocks = EvenShare({0, DivideUp(part.size(), kAlignment)}, world_size(), rank);
    return {std::min(part.first + blocks.first * kAlignment, part.end),
            std::min(part.first + blocks.end * kAlignment, part.end)};
  }

  static void Include(std::vector<Transfer>& transfers, const Transfer& transfer) {
    if (transfer.count > 0) transfers.push_back(transfer);
  }

  int64_t LargestWorkspace() const {
    int64_t floats = 0;
    for (const auto& [size, program] : recipe_.programs)
      floats = std::max(floats, program->workspace_floats());
    return floats;
  }

  Address Allocate(int64_t floats) {
    return std::exchange(script_.end, script_.end + RoundUp(floats, kAlignment));
  }

  int Append(int stream, Command::Work work, const std::vector<Partial>& inputs) {
    Command command = {.stream = stream, .work = std::move(work)};
    for (const Partial& input : inputs) {
      if (script_.commands[input.command].stream != stream) command.after.push_back(input.command);
    }
    script_.commands.push_back(std::move(command));
    return static_cast<int>(script_.commands.size()) - 1;
  }

  const StepRecipe& recipe_;
  const bool staged_;
  const int64_t sums_size_;
  const int64_t leaves_;
  Script script_;
};

}  // namespace

Script BuildStepScript(const StepRecipe& recipe) { return ScriptBuilder(recipe).Build(); }

}  // namespace ddp
