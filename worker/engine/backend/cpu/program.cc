#include "worker/engine/backend/cpu/program.h"

#include "worker/engine/backend/cpu/timed.h"

namespace ddp::engine::cpu {

CpuProgram::CpuProgram(int64_t samples, std::vector<Segment> segments, std::vector<Place> places,
                       int64_t workspace_floats, std::vector<float> constants)
    : samples_(samples),
      segments_(std::move(segments)),
      places_(std::move(places)),
      workspace_floats_(workspace_floats),
      constants_(std::move(constants)) {}

void CpuProgram::Run(const RunProgram& command, void* memory, const Table& table,
                     std::span<const int64_t> samples, RandomKey key, double& load_seconds,
                     Profile* profile) const {
  const auto locate = [&](int buffer, int64_t sample) -> float* {
    if (buffer == kNoBuffer) return nullptr;
    const Place& place = places_[buffer];
    float* base = place.storage == Storage::kConstants ? const_cast<float*>(constants_.data())
                                                       : command.Base(place.storage).In(memory);
    return base + place.offset + sample * place.sample_pitch;
  };
  for (const Segment& segment : segments_) {
    if (command.direction == (segment.backward ? Direction::kForward : Direction::kBackward))
      continue;
    for (int64_t turn = 0; turn * segment.width < samples_; ++turn) {
      const Range piece = Piece({0, samples_}, segment.width, turn);
      const Context context = {&table,
                               samples.subspan(command.first_sample + piece.first, piece.size()),
                               piece.first,
                               piece.first == 0,
                               piece.end == samples_,
                               key.With(command.micro_batch),
                               &load_seconds};
      for (const Call& call : segment.calls) {
        float* buffers[kMaxBuffersACall];
        for (size_t i = 0; i < call.buffers.size(); ++i)
          buffers[i] = locate(call.buffers[i], piece.first);
        Timed(profile, call.name, call.flops_a_sample * static_cast<double>(piece.size()),
              [&] { call.kernel(context, buffers); });
      }
    }
  }
}

}  // namespace ddp::engine::cpu
