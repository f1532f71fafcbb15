#pragma once

#include "worker/engine/parallel/step_builder.h"
#include "worker/runtime/comm/reduction_tree.h"

namespace ddp::engine {

// The inside of BuildStep.
class CommandListBuilder {
 public:
  explicit CommandListBuilder(const StepRecipe& recipe);

  CommandList Build() &&;

 private:
  static constexpr int kMainStream = 0;

  // A subtree's sum: where it is, and the command that completes it.
  struct Partial {
    Address address = 0;
    int command = -1;
  };
  using Fold = runtime::TreeFold<Partial>;
  using Roots = std::vector<Fold::Root>;

  int world_size() const { return static_cast<int>(recipe_.shares.size()); }
  Range ShareOf(int rank) const { return recipe_.shares[rank]; }

  std::vector<Roots> ComputeOwnShare();
  std::vector<Fold> ComputeRun(int stream, Range run);
  Roots ComputeAsStage();  // In pipeline_script.cc.
  RunProgram RunFor(int64_t piece) const;
  Address TakeSums();

  std::vector<Partial> SumAcrossStreams(const Roots& roots, Range part);
  Partial Add(Partial left, Partial right, Range part, int stream);
  std::vector<Range> SubtreesOf(int rank) const;
  Partial SumAcrossRanks(const std::vector<Partial>& roots, Range part, Address total);
  bool SwapsWhole(Range part) const;
  int SumAndGather(const std::vector<Partial>& roots, Range window, Address total);
  int SumSlices(const std::vector<Partial>& roots,
                const std::function<std::vector<Range>(int)>& slices_of, Address total);
  Range SliceOf(Range part, int rank) const;
  void Include(std::vector<Transfer>& transfers, int rank, Address data, int64_t count) const;
  void Conclude(const std::vector<Partial>& complete);

  int64_t LargestWorkspace() const;
  Address Allocate(int64_t floats);
  int Append(int stream, Command::Work work, const std::vector<Partial>& inputs);

  const StepRecipe& recipe_;
  const bool overlaps_;
  const int64_t sums_size_;
  const int64_t leaves_;
  std::vector<int> busy_ranks_;      // Those with a share.
  std::vector<Partial> start_;       // What every stream waits for.
  std::vector<Address> spare_sums_;  // Of the stream that is being built.
  CommandList list_;
};

}  // namespace ddp::engine
