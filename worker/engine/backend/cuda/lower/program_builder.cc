#include "worker/engine/backend/cuda/lower/program_builder.h"

#include <set>

#include "worker/engine/graph/memory_plan.h"

namespace ddp::engine::cuda {
namespace {

int64_t FloatsFor(int64_t count, bool narrow) { return narrow ? DivideUp(count, 2) : count; }

absl::Status LaunchFused(const FusedKernel& kernel, const Frame& f) {
  const RandomKey* key = &f.surroundings.step->key;
  uint64_t piece = f.command.micro_batch;
  std::vector<float*> buffers;
  for (const ValueId id : kernel.buffers) buffers.push_back(f.at(id));
  std::vector<void*> parameters = {&key, &piece};
  for (float*& buffer : buffers) parameters.push_back(&buffer);
  DDP_CUDA(cudaLaunchKernel(static_cast<const void*>(kernel.function), dim3(kernel.blocks),
                            dim3(kernel.threads), parameters.data(), 0, f.lane.stream));
  return absl::OkStatus();
}

}  // namespace

std::vector<ValueId> ProgramBuilder::Step::Reads() const {
  if (!fusion) return reads;
  std::vector<ValueId> ids;
  for (const Access& input : fusion->inputs) ids.push_back(input.value);
  return ids;
}

std::vector<ValueId> ProgramBuilder::Step::Writes() const {
  if (!fusion) return writes;
  std::vector<ValueId> ids;
  for (const Fusion::Output& output : fusion->outputs) ids.push_back(output.to.value);
  return ids;
}

void ProgramBuilder::BeginNode(int64_t node) {
  node_ = node;
  if (node == graph_.first_backward_node) first_of_pass_ = steps_.size();
}

ValueId ProgramBuilder::AddScratch(int64_t count, bool narrow) {
  return count == 0 ? kNoValue : graph_.AddValue({.size = count, .narrow = narrow});
}

ValueId ProgramBuilder::AddPart(ValueId whole, Range elements) {
  const bool narrow = graph_.values[whole].narrow;
  const ValueId part = graph_.AddValue(
      {elements.size(), Storage::kWorkspace, FloatsFor(elements.first, narrow), narrow});
  wholes_[part] = whole;
  return part;
}

void ProgramBuilder::Overwrite(ValueId old, ValueId with) { wholes_[with] = WholeOf(old); }

ValueId ProgramBuilder::AddWeights(Range floats) {
  return graph_.AddValue({floats.size(), Storage::kWeights, floats.first});
}

void ProgramBuilder::AddCall(std::vector<ValueId> reads, std::vector<ValueId> writes, Call call) {
  std::erase(reads, kNoValue);
  std::erase(writes, kNoValue);
  steps_.push_back({node_, std::nullopt, std::move(call), std::move(reads), std::move(writes)});
  NoteWrites(steps_.size() - 1);
}

// A fusion moves up to an earlier one, but not past the last writer of anything that it touches.
void ProgramBuilder::AddFusion(Fusion fusion) {
  if (fusion.outputs.empty() || fusion.count == 0) return;
  fusion.Prune();
  Step added = {node_, std::move(fusion)};
  size_t earliest = first_of_pass_;
  for (const std::vector<ValueId>& ids : {added.Reads(), added.Writes()}) {
    for (const ValueId id : ids) {
      if (const auto found = last_writers_.find(WholeOf(id)); found != last_writers_.end())
        earliest = std::max(earliest, found->second);
    }
  }
  for (size_t host = earliest; host < steps_.size(); ++host) {
    std::optional<Fusion>& earlier = steps_[host].fusion;
    std::optional<Fusion> merged = earlier ? earlier->MergedWith(*added.fusion) : std::nullopt;
    if (!merged) continue;
    earlier = std::move(merged);
    return NoteWrites(host);
  }
  steps_.push_back(std::move(added));
  NoteWrites(steps_.size() - 1);
}

void ProgramBuilder::NoteWrites(size_t step) {
  for (const ValueId id : steps_[step].Writes())
    last_writers_[WholeOf(id)] = std::max(last_writers_[WholeOf(id)], step);
}

void ProgramBuilder::DropUnread() {
  std::set<ValueId> read;
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    if (step->fusion) {
      std::erase_if(step->fusion->outputs, [&](const Fusion::Output& output) {
        return graph_.values[output.to.value].storage == Storage::kWorkspace &&
               !read.contains(output.to.value);
      });
      step->fusion->Prune();
    }
    for (const ValueId id : step->Reads()) read.insert(WholeOf(id));
  }
  std::erase_if(steps_,
                [](const Step& step) { return step.fusion && step.fusion->outputs.empty(); });
}

int64_t ProgramBuilder::PlanWorkspace() {
  std::vector<Lifetime> lifetimes(graph_.values.size());
  for (int64_t step = 0; step < std::ssize(steps_); ++step) {
    for (const std::vector<ValueId>& ids : {steps_[step].Reads(), steps_[step].Writes()}) {
      for (const ValueId id : ids) {
        const Value& value = graph_.values[WholeOf(id)];
        if (value.storage != Storage::kWorkspace) continue;
        lifetimes[WholeOf(id)].floats = FloatsFor(value.size, value.narrow);
        lifetimes[WholeOf(id)].Include({step, step + 1});
      }
    }
  }
  const MemoryPlan plan = PlanMemory(lifetimes);
  for (ValueId id = 0; id < std::ssize(lifetimes); ++id)
    graph_.values[id].offset += plan.offsets[WholeOf(id)];
  return plan.floats;
}

std::vector<int64_t> ProgramBuilder::CountBytes() const {
  std::set<ValueId> read;
  for (const Step& step : steps_) {
    for (const ValueId id : step.Reads()) read.insert(WholeOf(id));
  }
  std::vector<int64_t> by_node(graph_.nodes.size());
  for (const Step& step : steps_) {
    std::map<ValueId, int64_t> elements;
    for (const ValueId id : step.reads) elements[id] = graph_.values[id].size;
    for (const ValueId id : step.writes) {
      // What nothing reads is a library's workspace.
      if (graph_.values[id].storage != Storage::kWorkspace || read.contains(WholeOf(id)))
        elements[id] = graph_.values[id].size;
    }
    if (step.fusion) {
      for (const std::vector<ValueId>& ids : {step.Reads(), step.Writes()}) {
        for (const ValueId id : ids) elements[id] += step.fusion->count;
      }
    }
    for (const auto& [id, count] : elements) {
      const Value& value = graph_.values[id];
      by_node[step.node] += std::min(count, value.size) * (value.narrow ? 2 : FloatPtr::kSize);
    }
  }
  return by_node;
}

std::unique_ptr<CudaProgram> ProgramBuilder::Finish() && {
  DropUnread();
  auto program = std::make_unique<CudaProgram>();
  program->workspace_size = PlanWorkspace();
  program->bytes_moved = CountBytes();
  program->calls.resize(graph_.nodes.size());
  for (Step& step : steps_) {
    if (step.fusion) {
      program->kernels.push_back(std::make_shared<FusedKernel>(SourceOf(*step.fusion)));
      step.call = [kernel = program->kernels.back()](const Frame& f) {
        return LaunchFused(*kernel, f);
      };
    }
    program->calls[step.node].push_back(std::move(step.call));
  }
  program->graph = std::move(graph_);
  return program;
}

}  // namespace ddp::engine::cuda
