#include "worker/cpu/program.h"

#include "worker/cpu/kernels/vector_unit.h"

namespace ddp::cpu {

CpuProgram::CpuProgram(int64_t samples, std::vector<Segment> segments, std::vector<Place> places,
                       int64_t workspace_floats, std::vector<float> constants)
    : samples_(samples),
      lanes_(Lanes()),
      segments_(std::move(segments)),
      places_(std::move(places)),
      workspace_floats_(workspace_floats),
      constants_(std::move(constants)) {}

void CpuProgram::Run(const RunProgram& command, float* memory, const Table& table,
                     std::span<const int64_t> samples, RandomKey key, double& load_seconds) const {
  const auto locate = [&](int buffer, int64_t group) -> float* {
    if (buffer == kNoBuffer) return nullptr;
    const Place& place = places_[buffer];
    if (place.storage == Storage::kConstants) return const_cast<float*>(&constants_[place.offset]);
    return memory + command.Base(place.storage) + place.offset + group * place.group_pitch;
  };
  for (const Segment& segment : segments_) {
    if (command.direction == (segment.backward ? Direction::kForward : Direction::kBackward))
      continue;
    const int64_t width = segment.for_each_group ? lanes_ : samples_;
    for (int64_t group = 0; group * width < samples_; ++group) {
      const Range piece = Piece({0, samples_}, width, group);
      const Context context = {&table,
                               samples.subspan(command.first_sample + piece.first, piece.size()),
                               piece.first,
                               piece.first == 0,
                               piece.end == samples_,
                               key.With(command.piece),
                               &load_seconds};
      for (const Call& call : segment.calls) {
        float* buffers[kMostBuffersACall];
        for (size_t i = 0; i < call.buffers.size(); ++i)
          buffers[i] = locate(call.buffers[i], group);
        call.kernel(context, buffers);
      }
    }
  }
}

}  // namespace ddp::cpu
