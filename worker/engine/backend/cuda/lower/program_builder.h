#pragma once

#include <map>
#include <memory>
#include <optional>

#include "worker/engine/backend/cuda/fusion/fusion.h"
#include "worker/engine/backend/cuda/program.h"

namespace ddp::engine::cuda {

// Takes each node's calls and fusions in running order. It merges the fusions, drops what nothing
// reads, and gives the rest its place in the workspace.
class ProgramBuilder {
 public:
  explicit ProgramBuilder(Graph graph) : graph_(std::move(graph)) {}

  const Graph& graph() const { return graph_; }

  // What is added from now on belongs to this node.
  void BeginNode(int64_t node);

  // kNoValue if `count` is 0.
  ValueId AddScratch(int64_t count, bool narrow = false);
  ValueId AddConstants(const std::vector<float>& numbers) { return graph_.AddConstants(numbers); }
  // Some of the elements of `whole`, from a multiple of kAlignment on.
  ValueId AddPart(ValueId whole, Range elements);
  // Gives a value, which the next call writes, the memory of one that it reads.
  void Overwrite(ValueId old, ValueId with);
  ValueId AddWeights(Range floats);

  void AddCall(std::vector<ValueId> reads, std::vector<ValueId> writes, Call call);
  void AddFusion(Fusion fusion);

  std::unique_ptr<CudaProgram> Finish() &&;

 private:
  struct Step {
    std::vector<ValueId> Reads() const;
    std::vector<ValueId> Writes() const;

    int64_t node = 0;
    std::optional<Fusion> fusion;
    // Otherwise these.
    Call call;
    std::vector<ValueId> reads, writes;
  };

  ValueId WholeOf(ValueId id) const { return wholes_.contains(id) ? wholes_.at(id) : id; }
  void NoteWrites(size_t step);
  void DropUnread();
  int64_t PlanWorkspace();
  std::vector<int64_t> CountBytes() const;

  Graph graph_;
  int64_t node_ = 0;
  std::vector<Step> steps_;
  size_t first_of_pass_ = 0;  // In a pipeline, the two passes run apart.
  std::map<ValueId, size_t> last_writers_;
  std::map<ValueId, ValueId> wholes_;  // Of parts.
};

}  // namespace ddp::engine::cuda
