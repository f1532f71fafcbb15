#include "worker/engine/backend/cpu/kernels/patches.h"

#include <map>

namespace ddp::engine::cpu {
namespace {

int32_t Small(int64_t value) { return static_cast<int32_t>(value); }

// Along one axis: the positions whose taps read at the same distances from their anchors.
struct Bands {
  using Taps = std::vector<std::pair<int64_t, int64_t>>;  // Tap and distance.
  struct Position {
    int64_t own;
    int64_t anchor;
  };

  Bands(const Axis& axis, bool of_output)
      : own_size(of_output ? axis.in : axis.out), read_size(of_output ? axis.out : axis.in) {
    for (int64_t position = 0; position < own_size; ++position) {
      const int64_t anchor = of_output ? position / axis.stride : position * axis.stride;
      Taps taps;
      for (int64_t tap = 0; tap < axis.kernel; ++tap) {
        const int64_t shifted = position - axis.Source(0, tap);
        if (of_output && shifted % axis.stride != 0) continue;
        const int64_t read = of_output ? shifted / axis.stride : axis.Source(position, tap);
        if (read >= 0 && read < read_size) taps.emplace_back(tap, read - anchor);
      }
      by_taps[taps].push_back({position, anchor});
    }
  }

  int64_t own_size;
  int64_t read_size;
  std::map<Taps, std::vector<Position>> by_taps;
};

Patches OfWindow(const Window& window, bool of_output) {
  const Bands rows(window.rows, of_output);
  const Bands columns(window.columns, of_output);
  const int64_t read_channels = of_output ? window.out_channels : window.in_channels;
  const int64_t own_channels = of_output ? window.in_channels : window.out_channels;
  const int64_t length = read_channels / window.groups;
  Patches patches = {window.taps() * length};
  for (const auto& [row_taps, ys] : rows.by_taps) {
    for (const auto& [column_taps, xs] : columns.by_taps) {
      Patches::Region& region = patches.regions.emplace_back();
      for (const auto& [row_tap, down] : row_taps) {
        for (const auto& [column_tap, across] : column_taps) {
          const Patches::Run run = {Small((down * columns.read_size + across) * read_channels),
                                    Small((row_tap * window.columns.kernel + column_tap) * length),
                                    Small(length)};
          Patches::Run* last = region.runs.empty() ? nullptr : &region.runs.back();
          if (last != nullptr && last->offset + last->length == run.offset &&
              last->column + last->length == run.column) {
            last->length += run.length;
          } else {
            region.runs.push_back(run);
          }
        }
      }
      for (int64_t sample = 0; sample < window.batch; ++sample) {
        for (const Bands::Position& y : ys) {
          for (const Bands::Position& x : xs) {
            region.sources.push_back(
                Small(((sample * rows.read_size + y.anchor) * columns.read_size + x.anchor) *
                      read_channels));
            region.targets.push_back(Small(
                ((sample * rows.own_size + y.own) * columns.own_size + x.own) * own_channels));
          }
        }
      }
    }
  }
  return patches;
}

}  // namespace

Patches Patches::OfMatrix(int64_t rows, int64_t columns, int64_t source_pitch,
                          int64_t target_pitch) {
  Region region = {.runs = {{0, 0, Small(columns)}}};
  for (int64_t row = 0; row < rows; ++row) {
    region.sources.push_back(Small(row * source_pitch));
    region.targets.push_back(Small(row * target_pitch));
  }
  return {columns, {region}};
}

int64_t Patches::rows() const {
  int64_t count = 0;
  for (const Region& region : regions) count += std::ssize(region.sources);
  return count;
}

Patches Patches::OfInput(const Window& window) { return OfWindow(window, false); }
Patches Patches::OfOutput(const Window& window) { return OfWindow(window, true); }

}  // namespace ddp::engine::cpu
