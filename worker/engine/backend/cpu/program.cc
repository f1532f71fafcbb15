#include "worker/engine/backend/cpu/program.h"

#include "worker/engine/backend/cpu/kernels/lookahead.h"
#include "worker/engine/backend/cpu/kernels/moves.h"
#include "worker/engine/backend/cpu/timed.h"

namespace ddp::engine::cpu {
namespace {

Elements Locate(const CpuProgram& program, const MicroBatch& batch, const Context& turn,
                int buffer) {
  if (buffer == kNoBuffer) return {};
  const Place& place = program.places[buffer];
  if (place.packed) return batch.packed == nullptr ? nullptr : batch.packed + place.offset;
  float* base = place.storage == Storage::kConstants ? const_cast<float*>(program.constants.data())
                                                     : batch.Base(place.storage);
  const int64_t band = place.bands.empty() ? 0 : place.bands[turn.band].first;
  return Elements(base + place.offset, place.narrow) +
         (turn.first_sample * place.sample_pitch + band);
}

Context ContextOf(const CpuProgram& program, const Segment& segment, const MicroBatch& batch,
                  int64_t turn) {
  const Range piece = Piece({0, program.samples}, segment.width, turn / segment.bands);
  const bool last = piece.end == program.samples && (turn + 1) % segment.bands == 0;
  return {.table = batch.table,
          .samples = batch.samples.subspan(piece.first, piece.size()),
          .first_sample = piece.first,
          .band = turn % segment.bands,
          .first_turn = turn == 0,
          .last_turn = last,
          .siblings = last ? batch.siblings : Siblings(),
          .key = batch.key,
          .load_seconds = batch.load_seconds};
}

void LookAhead(const CpuProgram& program, const Segment& segment, const MicroBatch& batch,
               const Context& next) {
  // More would push the present turn out of the second-level cache.
  constexpr int64_t kMaxBytes = 512 << 10;
  int64_t room = kMaxBytes;
  for (const int buffer : segment.streamed) {
    const Place& place = program.places[buffer];
    const int64_t count = place.bands.empty() ? place.sample_pitch * std::ssize(next.samples)
                                              : place.bands[next.band].size();
    const int64_t bytes = std::min(room, count * (place.narrow ? 2 : 4));
    if (bytes > 0) Lookahead::OfThisThread().Add(Locate(program, batch, next, buffer).data, bytes);
    room -= bytes;
  }
}

void RunSegment(const CpuProgram& program, const Segment& segment, const MicroBatch& batch) {
  const int64_t turns = DivideUp(program.samples, segment.width) * segment.bands;
  for (int64_t turn = 0; turn < turns; ++turn) {
    const Context context = ContextOf(program, segment, batch, turn);
    Lookahead::OfThisThread().Clear();
    if (!context.last_turn)
      LookAhead(program, segment, batch, ContextOf(program, segment, batch, turn + 1));
    const double share =
        static_cast<double>(context.samples.size()) / static_cast<double>(segment.bands);
    for (const Call& call : segment.calls) {
      Elements buffers[kMaxBuffersACall];
      for (size_t i = 0; i < call.buffers.size(); ++i)
        buffers[i] = Locate(program, batch, context, call.buffers[i]);
      Timed(batch.profile, call.name, call.flops_a_sample * share,
            [&] { call.kernel(context, buffers); });
    }
  }
}

}  // namespace

void CpuProgram::Pack(const PackWeights& command, void* memory) const {
  int part = command.part;
  for (const Packer& packer : packers) {
    // A small weight has only a first part.
    packer.pack(command.weights.In(memory) + packer.weight, part++ % command.parts, command.parts,
                command.packed.As<float>().In(memory) + packer.packed);
  }
}

void CpuProgram::Run(const MicroBatch& batch) const {
  for (const Segment& segment : segments) {
    if (batch.direction != (segment.backward ? Direction::kForward : Direction::kBackward))
      RunSegment(*this, segment, batch);
  }
  if (batch.siblings.empty()) return;
  Timed(batch.profile, "add to the tree", 0, [&] {
    for (const Range part : plain_sums)
      AddToSiblings(batch.sums + part.first, part.size(), batch.sums + part.first, batch.siblings);
  });
}

}  // namespace ddp::engine::cpu
