#include "worker/engine/backend/cpu/program_builder.h"

#include "worker/engine/backend/cpu/kernels/layout.h"
#include "worker/engine/backend/cpu/kernels/vector_unit.h"
#include "worker/engine/graph/memory_plan.h"

namespace ddp::engine::cpu {

ProgramBuilder::ProgramBuilder(const Graph& graph)
    : graph_(graph), lanes_(Lanes()), segments_{{graph.samples}}, call_scratch_(SharedScratch(0)) {}

Layout ProgramBuilder::LayoutOf(ValueId id) const {
  const auto found = written_as_.find(id);
  return found == written_as_.end() ? Layout::kRows : found->second;
}

int64_t ProgramBuilder::WidthOf(ValueId id) const {
  const auto found = buffer_of_.find({id, Layout::kRows});
  const int64_t width = segments_.back().width;
  return found != buffer_of_.end() && LoopUses(found->second, true) && samples() % width == 0
             ? width
             : samples();
}

int ProgramBuilder::In(ValueId id, Layout layout) {
  if (id == kNoValue) return kNoBuffer;
  if (const auto found = buffer_of_.find({id, layout}); found != buffer_of_.end())
    return found->second;
  if (const auto deferred = deferred_.extract(id)) Compute(deferred.mapped(), samples(), Out(id));
  if (!written_as_.contains(id)) Out(id);  // A weight or a constant.
  if (layout == LayoutOf(id)) return buffer_of_.at({id, layout});

  const int source = buffer_of_.at({id, LayoutOf(id)});
  const int converted = Out(id, layout);
  const bool to_lanes = layout == Layout::kLanes;
  ForEachGroup(
      [to_lanes, size = value(id).size / samples()](const Context& context, const float* from,
                                                    float* to) {
        const int64_t count = std::ssize(context.samples);
        to_lanes ? RowsToLanes(from, count, size, to) : LanesToRows(from, count, size, size, to);
      },
      to_lanes ? Slices(source) : source, to_lanes ? converted : Slices(converted));
  return converted;
}

int ProgramBuilder::SlicesIn(ValueId id, int64_t width) {
  if (width == samples()) return In(id);
  const auto found = deferred_.find(id);
  if (found == deferred_.end()) return Slices(In(id));
  Deferred& deferred = found->second;
  if (deferred.latest_loop != segments_.size() || segments_.back().width != width) {
    Compute(deferred, width, deferred.latest_slices = Slices(SharedScratch(value(id).size)));
    deferred.latest_loop = segments_.size();
  }
  return deferred.latest_slices;
}

void ProgramBuilder::Defer(const Node& node, ValueId id, Recipe recipe) {
  deferred_[id] = {label_, std::move(recipe)};
  // A port holds the next micro-batch's values once its last reader in the graph has run.
  if (std::any_of(node.inputs.begin(), node.inputs.end(),
                  [&](ValueId input) { return value(input).storage == Storage::kPorts; }))
    In(id);
}

void ProgramBuilder::Compute(const Deferred& deferred, int64_t width, int slices) {
  Naming readers = std::exchange(label_, deferred.label);
  deferred.recipe(width, slices);
  label_ = std::move(readers);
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
  return Slices(SharedScratch(floats * groups()), floats / lanes_);
}

int ProgramBuilder::SharedScratch(int64_t floats) { return AddBuffer({}, floats); }

int ProgramBuilder::CallScratch(int64_t floats) {
  buffers_[call_scratch_].floats = std::max(buffers_[call_scratch_].floats, floats);
  return call_scratch_;
}

int ProgramBuilder::AddBuffer(Place place, int64_t floats) {
  const auto index = static_cast<int>(buffers_.size());
  buffers_.push_back({place, floats, index});
  return index;
}

int ProgramBuilder::Slices(int buffer, int64_t sample_pitch) {
  buffers_.push_back(buffers_[buffer]);
  buffers_.back().place.sample_pitch = sample_pitch;
  return static_cast<int>(buffers_.size()) - 1;
}

void ProgramBuilder::OnNode(const Node& node, decltype(Call::kernel) kernel,
                            const std::vector<int>& more, Layout layout) {
  Call call = {std::move(kernel)};
  for (const ValueId id : node.inputs) call.buffers.push_back(In(id, layout));
  for (const ValueId id : node.outputs) call.buffers.push_back(Out(id, layout));
  call.buffers.insert(call.buffers.end(), more.begin(), more.end());
  Append(layout == Layout::kLanes ? lanes_ : samples(), std::move(call));
}

bool ProgramBuilder::LoopUses(int base, bool by_slices) const {
  const std::vector<Call>& calls = segments_.back().calls;
  return std::any_of(calls.begin(), calls.end(), [&](const Call& call) {
    return std::any_of(call.buffers.begin(), call.buffers.end(), [&](int buffer) {
      return buffer != kNoBuffer && buffers_[buffer].base == base && (buffer != base) == by_slices;
    });
  });
}

void ProgramBuilder::Append(int64_t width, Call call) {
  width = std::min(width, samples());
  // A buffer is whole only after the last turn, and its slices are final only then.
  const auto must_wait = [&](int buffer) {
    return buffer != kNoBuffer && LoopUses(buffers_[buffer].base, buffers_[buffer].base == buffer);
  };
  if (segments_.back().width != width ||
      (width < samples() && std::any_of(call.buffers.begin(), call.buffers.end(), must_wait))) {
    segments_.push_back({width, backward_});
  }
  call.name = label_.name;
  call.flops_a_sample = std::exchange(label_.flops, 0) / static_cast<double>(samples());
  segments_.back().calls.push_back(std::move(call));
}

void ProgramBuilder::BeginBackward() {
  backward_ = true;
  segments_.push_back({samples(), backward_});
}

std::unique_ptr<CpuProgram> ProgramBuilder::Finish() && {
  // A buffer that outlasts one turn of a loop is alive during all of that loop.
  std::vector<Lifetime> within_turn(buffers_.size());
  std::vector<Lifetime> across_turns(buffers_.size());
  std::vector<Range> loop_of(buffers_.size());
  int64_t time = 0;
  for (const Segment& segment : segments_) {
    const Range whole = {time, time + std::ssize(segment.calls)};
    const bool loops = segment.width < samples();
    for (const Call& call : segment.calls) {
      const Range now = {time, time + 1};
      for (const int buffer : call.buffers) {
        if (buffer == kNoBuffer || buffers_[buffer].place.storage != Storage::kWorkspace) continue;
        const int base = buffers_[buffer].base;
        within_turn[base].Include(now);
        within_turn[base].floats = buffers_[buffer].place.sample_pitch * segment.width;
        across_turns[base].Include(loops ? whole : now);
        if (loops && buffer != base) loop_of[base] = whole;
      }
      ++time;
    }
  }

  const auto stays_in_loop = [&](size_t base) { return across_turns[base].calls == loop_of[base]; };
  std::vector<Lifetime> lifetimes(buffers_.size());
  for (size_t i = 0; i < buffers_.size(); ++i)
    lifetimes[i] =
        stays_in_loop(i) ? within_turn[i] : Lifetime{buffers_[i].floats, across_turns[i].calls};
  const MemoryPlan plan = PlanMemory(lifetimes);
  std::vector<Place> places;
  for (const Buffer& buffer : buffers_) {
    Place& place = places.emplace_back(buffer.place);
    if (place.storage != Storage::kWorkspace) continue;
    place.offset += plan.offsets[buffer.base];
    if (stays_in_loop(buffer.base)) place.sample_pitch = 0;
  }
  return std::make_unique<CpuProgram>(samples(), std::move(segments_), std::move(places),
                                      plan.floats, graph_.constants);
}

}  // namespace ddp::engine::cpu
