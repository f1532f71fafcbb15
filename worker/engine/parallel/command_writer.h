#pragma once

#include "worker/engine/graph/memory_plan.h"
#include "worker/engine/parallel/step_builder.h"
#include "worker/runtime/comm/reduction_tree.h"

namespace ddp::engine {

// Appends a recipe's commands to a list, and hands out the memory that they use.
class CommandWriter {
 public:
  static constexpr int kMainStream = 0;

  // A subtree's sum: where it is, and the command that completes it.
  struct Partial {
    FloatPtr sums;
    int command = -1;
  };
  using Fold = runtime::TreeFold<Partial>;
  using Roots = std::vector<Fold::Root>;

  explicit CommandWriter(const StepRecipe& recipe)
      : recipe_(recipe), list_{.feed = recipe.feed, .end = recipe.scratch} {}

  const StepRecipe& recipe() const { return recipe_; }
  CommandList& list() { return list_; }

  // Returns the command's number. It waits for those of `inputs` that are on other streams.
  int Append(int stream, Command::Work work, const std::vector<Partial>& inputs = {});
  // In place of `left`.
  Partial Add(Partial left, Partial right, Range bucket, int stream);
  // Without its sums and its workspace.
  RunProgram RunFor(int64_t micro_batch) const;

  template <typename T>
  DevicePtr<T> Allocate(int64_t count) {
    const int64_t bytes = RoundUp(count * DevicePtr<T>::kSize, kAlignment * FloatPtr::kSize);
    return std::exchange(list_.end, list_.end + bytes).template As<T>();
  }
  Address AllocateWorkspace();

  // Room for a micro-batch's sums. What one stream has released, only that stream may take again.
  FloatPtr TakeSums(int stream);
  void ReleaseSums(int stream, FloatPtr sums) { spare_sums_[stream].push_back(sums); }

 private:
  const StepRecipe& recipe_;
  CommandList list_;
  std::map<int, std::vector<FloatPtr>> spare_sums_;
};

}  // namespace ddp::engine
