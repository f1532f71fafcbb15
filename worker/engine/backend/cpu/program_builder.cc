#include "worker/engine/backend/cpu/program_builder.h"

#include <set>

#include "worker/engine/backend/cpu/kernels/layout.h"
#include "worker/engine/backend/cpu/kernels/moves.h"
#include "worker/engine/backend/cpu/kernels/vector_unit.h"
#include "worker/engine/graph/memory_plan.h"

namespace ddp::engine::cpu {
namespace {

int64_t FloatsFor(int64_t size, const Place& place) {
  return place.narrow ? DivideUp(size, 2) : size;
}

}  // namespace

ProgramBuilder::ProgramBuilder(const Graph& graph)
    : graph_(graph), lanes_(Lanes()), call_scratch_(SharedScratch(0)) {
  segments_.push_back({samples()});
}

Layout ProgramBuilder::LayoutOf(ValueId id) const {
  const auto found = written_as_.find(id);
  return found == written_as_.end() ? StoredAs(id) : found->second;
}

template <typename Condition>
int ProgramBuilder::FindInLoop(int base, const Condition& condition) const {
  for (const Call& call : segments_.back().calls) {
    for (const int buffer : call.buffers) {
      if (buffer != kNoBuffer && buffers_[buffer].base == base && condition(buffer)) return buffer;
    }
  }
  return kNoBuffer;
}

Turns ProgramBuilder::TurnsOf(ValueId id, int64_t granule) const {
  const auto found = buffer_of_.find({id, StoredAs(id)});
  const int64_t width = segments_.back().width;
  if (found == buffer_of_.end() || samples() % width != 0) return {samples()};
  const int view = FindInLoop(found->second, [&](int buffer) { return buffer != found->second; });
  if (view == kNoBuffer) return {samples()};
  int64_t end = 0;
  for (const Range band : buffers_[view].place.bands) {
    if (band.first != std::exchange(end, band.end) || band.first % granule != 0) return {width};
  }
  const bool covers = end == buffers_[view].place.sample_pitch;
  return {width, covers ? buffers_[view].place.bands : std::vector<Range>()};
}

int ProgramBuilder::In(ValueId id, Layout layout) {
  if (id == kNoValue) return kNoBuffer;
  if (const auto deferred = deferred_.extract(id))
    Compute(deferred.mapped(), {samples()}, Out(id, StoredAs(id)));
  if (!written_as_.contains(id)) Out(id, StoredAs(id));  // A weight, a constant or a port.
  if (const auto found = buffer_of_.find({id, layout}); found != buffer_of_.end())
    return found->second;

  const Layout from = layout == Layout::kRows ? LayoutOf(id) : Layout::kRows;
  const int source = In(id, from);
  const int converted = Out(id, layout);
  if (from != Layout::kLanes && layout != Layout::kLanes) {
    Convert(id, {samples()}, source, converted);
    return converted;
  }
  const bool to_lanes = layout == Layout::kLanes;
  const int64_t size = value(id).size / samples();
  ForEachGroup(
      [to_lanes, size](const Context& context, const float* x, float* y) {
        const int64_t count = std::ssize(context.samples);
        to_lanes ? RowsToLanes(x, count, size, y) : LanesToRows(x, count, size, size, y);
      },
      to_lanes ? View(source, size) : source, to_lanes ? converted : View(converted, size));
  return converted;
}

int ProgramBuilder::SlicesIn(ValueId id, const Turns& turns, Layout layout) {
  if (IsWhole(turns)) return In(id, layout);
  const auto deferred = deferred_.find(id);
  const bool computes =
      deferred != deferred_.end() && std::ranges::all_of(turns.bands, [&](Range band) {
        return band.first % deferred->second.granule == 0 &&
               band.end % deferred->second.granule == 0;
      });
  if (!computes && (layout == StoredAs(id) || buffer_of_.contains({id, layout})))
    return Slices(In(id, layout), turns);
  if (const Staged& staged = staged_[{id, layout}];
      staged.loop == segments_.size() && staged.turns == turns)
    return staged.slices;

  const int slices =
      Slices(AddBuffer({.narrow = layout == Layout::kNarrow}, value(id).size), turns);
  // What is stored as bfloat16 must be rounded, even if it is never stored.
  if (computes && (layout == Layout::kNarrow || !value(id).narrow)) {
    Compute(deferred->second, turns, slices);
  } else {
    Convert(id, turns, SlicesIn(id, turns, StoredAs(id)), slices);
  }
  staged_[{id, layout}] = {segments_.size(), turns, slices};
  return slices;
}

void ProgramBuilder::Defer(const Node& node, ValueId id, int64_t granule, Recipe recipe) {
  deferred_[id] = {label_, granule, std::move(recipe)};
  // A port holds the next micro-batch's values once its last reader in the graph has run.
  if (std::any_of(node.inputs.begin(), node.inputs.end(),
                  [&](ValueId input) { return value(input).storage == Storage::kPorts; }))
    In(id, StoredAs(id));
}

void ProgramBuilder::Compute(const Deferred& deferred, const Turns& turns, int slices) {
  Naming readers = std::exchange(label_, deferred.label);
  deferred.recipe(turns, slices);
  label_ = std::move(readers);
}

void ProgramBuilder::Convert(ValueId id, const Turns& turns, int from, int to) {
  Naming readers = std::exchange(label_, {"convert"});
  InTurns(
      turns,
      [bands = turns.bands, size = value(id).size, all = samples()](const Context& context,
                                                                    Elements x, Elements y) {
        cpu::Convert(
            x,
            bands.empty() ? size * std::ssize(context.samples) / all : bands[context.band].size(),
            y);
      },
      from, to);
  label_ = std::move(readers);
}

int ProgramBuilder::Out(ValueId id, Layout layout) {
  if (id == kNoValue) return kNoBuffer;
  written_as_.emplace(id, layout);
  const Value& made = value(id);
  Place place = layout == StoredAs(id) ? Place{made.storage, made.offset} : Place();
  place.narrow = layout == Layout::kNarrow;
  return buffer_of_[{id, layout}] = layout == Layout::kLanes
                                        ? GroupScratch(made.size / samples() * lanes_)
                                        : AddBuffer(place, made.size);
}

int ProgramBuilder::OutOver(ValueId id, ValueId input) {
  const Layout layout = StoredAs(id);
  if (id == kNoValue || !graph_.MayOverwrite(input, id)) return Out(id, layout);
  written_as_.emplace(id, layout);
  return buffer_of_[{id, layout}] = In(input, layout);
}

int ProgramBuilder::GroupScratch(int64_t floats) {
  return View(SharedScratch(floats * groups()), floats / lanes_);
}

int ProgramBuilder::CallScratch(int64_t floats) {
  buffers_[call_scratch_].size = std::max(buffers_[call_scratch_].size, floats);
  return call_scratch_;
}

int ProgramBuilder::Packed(ValueId weight, int64_t floats, Packer::Pack pack) {
  if (value(weight).storage != Storage::kWeights) return kNoBuffer;
  const int64_t offset = program_->packed_floats;
  program_->packed_floats += RoundUp(floats, kAlignment);
  program_->packers.push_back({value(weight).offset, offset, std::move(pack)});
  return AddBuffer({.storage = Storage::kWeights, .offset = offset, .packed = true}, floats);
}

bool ProgramBuilder::ClaimSum(ValueId id) {
  const Value& sum = value(id);
  if (sum.storage == Storage::kSums) claimed_sums_.push_back({sum.offset, sum.offset + sum.size});
  return sum.storage == Storage::kSums;
}

int ProgramBuilder::AddBuffer(Place place, int64_t size) {
  const auto index = static_cast<int>(buffers_.size());
  buffers_.push_back({std::move(place), size, index});
  return index;
}

int ProgramBuilder::View(int buffer, int64_t sample_pitch, std::vector<Range> bands) {
  Place& place = buffers_.emplace_back(Buffer(buffers_[buffer])).place;
  place.sample_pitch = sample_pitch;
  place.bands = std::move(bands);
  return static_cast<int>(buffers_.size()) - 1;
}

int ProgramBuilder::Slices(int buffer, const Turns& turns) {
  return IsWhole(turns) ? buffer : View(buffer, buffers_[buffer].size / samples(), turns.bands);
}

void ProgramBuilder::OnNode(const Node& node, decltype(Call::kernel) kernel,
                            const std::vector<int>& more, Layout layout) {
  const auto layout_of = [&](ValueId id) {
    return layout == Layout::kNarrow ? StoredAs(id) : layout;
  };
  Call call = {std::move(kernel)};
  for (const ValueId id : node.inputs) call.buffers.push_back(In(id, layout_of(id)));
  for (const ValueId id : node.outputs) call.buffers.push_back(Out(id, layout_of(id)));
  call.buffers.insert(call.buffers.end(), more.begin(), more.end());
  Append({layout == Layout::kLanes ? lanes_ : samples()}, std::move(call));
}

void ProgramBuilder::EndNode(const Node& node) {
  for (const ValueId id : node.outputs) {
    if (id == kNoValue) continue;
    const bool rounds = value(id).narrow && !deferred_.contains(id);
    if (rounds || value(id).storage != Storage::kWorkspace) In(id, StoredAs(id));
    if (rounds) written_as_[id] = Layout::kNarrow;
  }
  // Later nodes must see the rounded value, and a wider copy is not worth keeping for them.
  for (const auto* ids : {&node.inputs, &node.outputs}) {
    for (const ValueId id : *ids) {
      if (StoredAs(id) != Layout::kNarrow) continue;
      for (const Layout layout : {Layout::kLanes, Layout::kRows}) buffer_of_.erase({id, layout});
    }
  }
}

// A buffer is whole only after the last turn, and its slices are final only then. So are other
// bands than those in which the loop writes it.
bool ProgramBuilder::MustWait(int buffer) const {
  if (buffer == kNoBuffer) return false;
  const int base = buffers_[buffer].base;
  const bool written_here = buffers_[base].first_loop == segments_.size();
  return FindInLoop(base, [&](int other) {
           return (other == base) != (buffer == base) ||
                  (written_here && buffers_[other].place.bands != buffers_[buffer].place.bands);
         }) != kNoBuffer;
}

void ProgramBuilder::Append(const Turns& turns, Call call) {
  const int64_t width = std::min(turns.width, samples());
  const int64_t bands = std::max<int64_t>(std::ssize(turns.bands), 1);
  if (segments_.back().width != width || segments_.back().bands != bands ||
      (!IsWhole(turns) &&
       std::ranges::any_of(call.buffers, [&](int each) { return MustWait(each); }))) {
    segments_.push_back({width, bands, backward_});
  }
  for (const int buffer : call.buffers) {
    if (buffer == kNoBuffer) continue;
    size_t& first_loop = buffers_[buffers_[buffer].base].first_loop;
    if (first_loop == 0) first_loop = segments_.size();
  }
  call.name = label_.name;
  call.flops_a_sample = std::exchange(label_.flops, 0) / static_cast<double>(samples());
  segments_.back().calls.push_back(std::move(call));
}

void ProgramBuilder::BeginBackward() {
  backward_ = true;
  segments_.push_back({samples(), 1, backward_});
}

std::unique_ptr<CpuProgram> ProgramBuilder::Finish() && {
  // A buffer that outlasts one turn of a loop is alive during all of that loop.
  std::vector<Lifetime> within_turn(buffers_.size());
  std::vector<Lifetime> across_turns(buffers_.size());
  std::vector<Range> loop_of(buffers_.size());
  int64_t time = 0;
  for (const Segment& segment : segments_) {
    const Range whole = {time, time + std::ssize(segment.calls)};
    const bool loops = segment.width < samples() || segment.bands > 1;
    for (const Call& call : segment.calls) {
      const Range now = {time, time + 1};
      for (const int buffer : call.buffers) {
        if (buffer == kNoBuffer || buffers_[buffer].place.storage != Storage::kWorkspace) continue;
        const int base = buffers_[buffer].base;
        const Place& place = buffers_[buffer].place;
        within_turn[base].Include(now);
        within_turn[base].floats =
            FloatsFor(place.bands.empty() ? place.sample_pitch * segment.width
                                          : std::ranges::max(place.bands, {}, &Range::size).size(),
                      place);
        across_turns[base].Include(loops ? whole : now);
        if (loops && buffer != base) loop_of[base] = whole;
      }
      ++time;
    }
  }

  const auto stays_in_loop = [&](size_t base) { return across_turns[base].calls == loop_of[base]; };
  std::vector<Lifetime> lifetimes(buffers_.size());
  for (size_t i = 0; i < buffers_.size(); ++i) {
    lifetimes[i] = stays_in_loop(i) ? within_turn[i]
                                    : Lifetime{FloatsFor(buffers_[i].size, buffers_[i].place),
                                               across_turns[i].calls};
  }
  const MemoryPlan plan = PlanMemory(lifetimes);
  for (const Buffer& buffer : buffers_) {
    Place& place = program_->places.emplace_back(buffer.place);
    if (place.storage != Storage::kWorkspace) continue;
    place.offset += plan.offsets[buffer.base];
    if (stays_in_loop(buffer.base)) place.sample_pitch = 0, place.bands.clear();
  }
  for (Segment& segment : segments_) {
    std::set<int> bases;
    for (const Call& call : segment.calls) {
      for (const int buffer : call.buffers) {
        if (buffer != kNoBuffer && program_->places[buffer].sample_pitch > 0 &&
            bases.insert(buffers_[buffer].base).second)
          segment.streamed.push_back(buffer);
      }
    }
  }
  program_->samples = samples();
  program_->constants = graph_.constants;
  program_->plain_sums = Without({{0, graph_.sums_size}}, Merged(claimed_sums_));
  program_->workspace_floats = plan.floats;
  return std::move(program_);
}

}  // namespace ddp::engine::cpu
