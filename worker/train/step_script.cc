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
        leaves_(recipe.split.pieces()),
        script_{.feed = recipe.feed, .end = recipe.scratch} {}

  Script Build() && {
    const std::vector<Fold::Root> roots = SumOwnShare();
    const Address total = roots.empty() ? Allocate(recipe_.sums_size) : roots[0].sum.address;
    std::vector<Partial> needed;
    needed.reserve(roots.size());
    for (const Fold::Root& root : roots) needed.push_back(root.sum);
    if (recipe_.world_size > 1) needed = {SumAcrossRanks(needed, total)};
    if (std::optional<SgdUpdate> update = recipe_.update) {
      update->sums = total;
      update->samples = static_cast<float>(recipe_.split.samples);
      Append(kMainStream, *update, needed);
    }
    script_.totals = total + recipe_.sums_size - kTotalsSize;
    return std::move(script_);
  }

 private:
  Range ShareOf(int rank) const { return recipe_.split.PiecesOf(rank, recipe_.world_size); }

  // Streams take contiguous runs of micro-batches, as ranks do.
  std::vector<Fold::Root> SumOwnShare() {
    const Range share = ShareOf(recipe_.rank);
    Fold fold(leaves_);
    for (int stream = 0; stream < std::min<int64_t>(recipe_.streams, share.size()); ++stream) {
      const Address workspace = Allocate(LargestWorkspace());
      std::vector<Address> spare;
      const auto add = [&](Partial left, Partial right) {
        const int where = script_.commands[left.command].stream;
        if (where == stream) spare.push_back(right.address);
        const AddVectors sum = {left.address, left.address, right.address, recipe_.sums_size};
        return Partial{left.address, Append(where, sum, {left, right})};
      };
      const Range run = EvenShare(share, recipe_.streams, stream);
      for (int64_t piece = run.first; piece < run.end; ++piece) {
        if (spare.empty()) spare.push_back(Allocate(recipe_.sums_size));
        const Range samples = recipe_.split.SamplesOf(piece);
        const RunProgram compute = {
            .program = recipe_.programs.at(samples.size()),
            .first_sample = samples.first - recipe_.split.SamplesOf(share).first,
            .weights = recipe_.weights,
            .sums = spare.back(),
            .workspace = workspace};
        spare.pop_back();
        fold.Push({{piece, piece + 1}, {compute.sums, Append(stream, compute, {})}}, add);
      }
    }
    return fold.roots();
  }

  // Each rank finishes the tree for one slice of the vector: an all-to-all of the roots' slices,
  // the additions, and an all-gather of the results into `total`.
  Partial SumAcrossRanks(const std::vector<Partial>& roots, Address total) {
    const Range mine = SliceOf(recipe_.rank);
    const Address home = total + mine.first;
    Exchange scatter;
    Exchange gather;
    std::vector<Fold::Root> parts;
    for (int peer = 0; peer < recipe_.world_size; ++peer) {
      const std::vector<Range> subtrees = RootsOf(ShareOf(peer), leaves_);
      if (peer == recipe_.rank) {
        for (size_t i = 0; i < roots.size(); ++i) {
          parts.push_back({subtrees[i], {roots[i].address + mine.first}});
        }
        continue;
      }
      const Range theirs = SliceOf(peer);
      for (const Partial& root : roots)
        Include(scatter.sends, {peer, root.address + theirs.first, theirs.size()});
      for (const Range subtree : subtrees) {
        const Address place = roots.empty() && parts.empty() ? home : Allocate(mine.size());
        parts.push_back({subtree, {place}});
        Include(scatter.receives, {peer, place, mine.size()});
      }
      Include(gather.sends, {peer, home, mine.size()});
      Include(gather.receives, {peer, total + theirs.first, theirs.size()});
    }

    Append(kMainStream, std::move(scatter), roots);
    Fold fold(leaves_);
    for (const Fold::Root& part : parts) {
      fold.Push(part, [&](Partial left, Partial right) {
        // One of the parts lies at `home`, and every sum that includes it stays there.
        const Address out = right.address == home ? home : left.address;
        if (!mine.empty())
          Append(kMainStream, AddVectors{out, left.address, right.address, mine.size()}, {});
        return Partial{out};
      });
    }
    return {total, Append(kMainStream, std::move(gather), {})};
  }

  Range SliceOf(int rank) const {
    const Range blocks =
        EvenShare({0, DivideUp(recipe_.sums_size, kAlignment)}, recipe_.world_size, rank);
    return {std::min(blocks.first * kAlignment, recipe_.sums_size),
            std::min(blocks.end * kAlignment, recipe_.sums_size)};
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
  const int64_t leaves_;
  Script script_;
};

}  // namespace

Script BuildStepScript(const StepRecipe& recipe) { return ScriptBuilder(recipe).Build(); }

}  // namespace ddp
