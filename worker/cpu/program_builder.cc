#include "worker/cpu/program_builder.h"

#include "worker/cpu/kernels/layout.h"
#include "worker/cpu/kernels/vector_unit.h"
#include "worker/graph/memory_plan.h"

namespace ddp::cpu {

ProgramBuilder::ProgramBuilder(const Graph& graph) : graph_(graph), lanes_(Lanes()) {}

Layout ProgramBuilder::LayoutOf(ValueId id) const {
  const auto found = written_as_.find(id);
  return found == written_as_.end() ? Layout::kRows : found->second;
}

int ProgramBuilder::In(ValueId id, Layout layout) {
  if (id == kNoValue) return kNoBuffer;
  if (const auto found = buffer_of_.find({id, layout}); found != buffer_of_.end())
    return found->second;
  if (!written_as_.contains(id)) Out(id);  // A weight or a constant.
  if (layout == LayoutOf(id)) return buffer_of_.at({id, layout});

  const int source = buffer_of_.at({id, LayoutOf(id)});
  const int converted = Out(id, layout);
  ForEachGroup(
      [layout, size = value(id).size / samples()](const Context& context, const float* from,
                                                  float* to) {
        const int64_t count = std::ssize(context.samples);
        layout == Layout::kLanes
            ? RowsToLanes(from + context.first_sample * size, count, size, to)
            : LanesToRows(from, count, size, size, to + context.first_sample * size);
      },
      source, converted);
  // Whoever reads the rows wants all of them.
  if (layout == Layout::kRows) segments_.push_back({.backward = backward_});
  return converted;
}

int ProgramBuilder::Out(ValueId id, Layout layout) {
  if (id == kNoValue) return kNoBuffer;
  written_as_.emplace(id, layout);
  const Value& made = value(id);
  return buffer_of_[{id, layout}] = layout == Layout::kLanes
                                        ? GroupScratch(made.size / samples() * lanes_)
                                        : AddBuffer({made.storage, made.offset}, made.size);
}

int ProgramBuilder::GroupScratch(int64_t floats) {
  return AddBuffer({.group_pitch = floats}, floats * groups());
}

int ProgramBuilder::SharedScratch(int64_t floats) { return AddBuffer({}, floats); }

int ProgramBuilder::AddBuffer(Place place, int64_t floats) {
  buffers_.push_back({place, floats});
  return static_cast<int>(buffers_.size()) - 1;
}

void ProgramBuilder::OnNode(const Node& node, decltype(Call::kernel) kernel,
                            const std::vector<int>& more, Layout layout) {
  Call call = {std::move(kernel)};
  for (const ValueId id : node.inputs) call.buffers.push_back(In(id, layout));
  for (const ValueId id : node.outputs) call.buffers.push_back(Out(id, layout));
  call.buffers.insert(call.buffers.end(), more.begin(), more.end());
  Append(layout == Layout::kLanes, std::move(call));
}

void ProgramBuilder::Append(bool for_each_group, Call call) {
  if (segments_.empty() || segments_.back().for_each_group != for_each_group) {
    segments_.push_back({for_each_group, backward_});
  }
  segments_.back().calls.push_back(std::move(call));
}

void ProgramBuilder::BeginBackward() { segments_.push_back({.backward = backward_ = true}); }

std::unique_ptr<CpuProgram> ProgramBuilder::Finish() && {
  // A buffer that outlasts one turn of a loop is alive during all of that loop.
  std::vector<Lifetime> within_turn(buffers_.size());
  std::vector<Lifetime> across_turns(buffers_.size());
  std::vector<Range> loop_of(buffers_.size());
  int64_t time = 0;
  for (const Segment& segment : segments_) {
    const Range whole = {time, time + std::ssize(segment.calls)};
    for (const Call& call : segment.calls) {
      const Range now = {time, time + 1};
      for (const int buffer : call.buffers) {
        if (buffer == kNoBuffer || buffers_[buffer].place.storage != Storage::kWorkspace) continue;
        within_turn[buffer].Include(now);
        across_turns[buffer].Include(segment.for_each_group ? whole : now);
        if (segment.for_each_group) loop_of[buffer] = whole;
      }
      ++time;
    }
  }

  std::vector<Place> places;
  std::vector<Lifetime> lifetimes;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    Place& place = places.emplace_back(buffers_[i].place);
    if (place.group_pitch > 0 && across_turns[i].calls == loop_of[i]) {
      lifetimes.push_back({std::exchange(place.group_pitch, 0), within_turn[i].calls});
    } else {
      lifetimes.push_back({buffers_[i].floats, across_turns[i].calls});
    }
  }
  const MemoryPlan plan = PlanMemory(lifetimes);
  for (size_t i = 0; i < places.size(); ++i) places[i].offset += plan.offsets[i];
  return std::make_unique<CpuProgram>(samples(), std::move(segments_), std::move(places),
                                      plan.floats, graph_.constants);
}

}  // namespace ddp::cpu
