#include "worker/engine/backend/cpu/kernels/layout.h"

#include <cstring>

#include "worker/engine/backend/cpu/kernels/vector_unit.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/layout.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/transpose-inl.h"
#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

// Turns the group's bytes into floats, four of each sample at a time: one 32-bit word a lane.
void GatherBytes(const uint8_t* const* rows, int64_t size, float* group) {
  const hn::RebindToSigned<Floats> ints;
  int64_t i = 0;
  for (; i + 4 <= size; i += 4) {
    float* words = group + i * kLanes;
    DDP_UNROLL for (int64_t lane = 0; lane < kLanes; ++lane)
        std::memcpy(words + lane, rows[lane] + i, 4);
  }
  for (int64_t j = 0; j < i; j += 4) {
    auto words = hn::BitCast(ints, Load(group + j * kLanes));
    DDP_UNROLL for (int64_t byte = 0; byte < 4; ++byte) {
      Store(hn::ConvertTo(Floats(), hn::And(words, hn::Set(ints, 0xff))),
            group + (j + byte) * kLanes);
      words = hn::ShiftRight<8>(words);
    }
  }
  for (; i < size; ++i) {
    for (int64_t lane = 0; lane < kLanes; ++lane) group[i * kLanes + lane] = rows[lane][i];
  }
}

void LoadSamples(const Column& data, std::span<const int64_t> samples, float* group) {
  const int64_t bytes = data.row_bytes();
  const int64_t size = data.size;
  const uint8_t* rows[kLanes];
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    rows[lane] = reinterpret_cast<const uint8_t*>(data.data) +
                 samples[lane < std::ssize(samples) ? lane : 0] * bytes;
    for (int64_t at = 0; at < std::min<int64_t>(bytes, 1024); at += 64)
      __builtin_prefetch(rows[lane] + at);
  }
  if (data.is_bytes) {
    GatherBytes(rows, size, group);
  } else {
    for (int64_t i = 0; i < size; ++i) {
      for (int64_t lane = 0; lane < kLanes; ++lane)
        std::memcpy(group + i * kLanes + lane, rows[lane] + 4 * i, 4);
    }
  }
  // Two true divisions, so that the values are torchvision's to the bit.
  const Vector full_scale = Splat(data.full_scale);
  const auto live = hn::FirstN(Floats(), samples.size());
  const int64_t channels = std::ssize(data.mean);
  for (int64_t channel = 0; channel < channels; ++channel) {
    const Vector mean = Splat(data.mean[channel]);
    const Vector deviation = Splat(data.deviation[channel]);
    const Range run = EvenShare({0, size}, channels, channel);
    for (float* at = group + run.first * kLanes; at < group + run.end * kLanes; at += kLanes) {
      const Vector value = hn::Div(hn::Sub(hn::Div(Load(at), full_scale), mean), deviation);
      Store(hn::IfThenElseZero(live, value), at);
    }
  }
}

void LoadRows(const Column& data, std::span<const int64_t> samples, float* rows) {
  const int64_t run = data.size / std::ssize(data.mean);
  for (const int64_t sample : samples) {
    const std::byte* stored = data.data + sample * data.row_bytes();
    if (data.is_bytes) {
      ForEachFloat(data.size, [&](auto tag, int64_t i) HWY_ATTR {
        const auto bytes = hn::LoadU(hn::Rebind<uint8_t, decltype(tag)>(),
                                     reinterpret_cast<const uint8_t*>(stored) + i);
        hn::StoreU(hn::ConvertTo(tag, hn::PromoteTo(hn::RebindToSigned<decltype(tag)>(), bytes)),
                   tag, rows + i);
      });
    } else {
      std::memcpy(rows, stored, data.row_bytes());
    }
    for (size_t channel = 0; channel < data.mean.size(); ++channel, rows += run) {
      ForEachFloat(run, [&](auto tag, int64_t i) HWY_ATTR {
        const auto value = hn::LoadU(tag, rows + i) / hn::Set(tag, data.full_scale);
        hn::StoreU(
            (value - hn::Set(tag, data.mean[channel])) / hn::Set(tag, data.deviation[channel]), tag,
            rows + i);
      });
    }
  }
}

void RowsToLanes(const float* rows, int64_t samples, int64_t size, float* group) {
  if (samples < kLanes) std::fill_n(group, size * kLanes, 0.0F);
  Transpose(rows, size, samples, size, group, kLanes);
}

void LanesToRows(const float* group, int64_t samples, int64_t size, int64_t pitch, float* rows) {
  Transpose(group, kLanes, size, samples, rows, pitch);
  for (int64_t lane = 0; lane < samples; ++lane) {
    std::fill(rows + lane * pitch + size, rows + (lane + 1) * pitch, 0.0F);
  }
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

namespace {

HWY_EXPORT(LoadSamples);
HWY_EXPORT(LoadRows);
HWY_EXPORT(RowsToLanes);
HWY_EXPORT(LanesToRows);

// Calls copy(offset without padding, offset with it, floats) for each row of the input.
template <typename Copy>
void ForEachRow(const Window& window, const Copy& copy) {
  const Axis& rows = window.rows;
  const Axis& columns = window.columns;
  const int64_t lanes = Lanes();
  for (int64_t channel = 0; channel < window.in_channels; ++channel) {
    for (int64_t row = 0; row < rows.in; ++row) {
      const int64_t padded_row = channel * rows.padded() + rows.pad_before + row;
      copy((channel * rows.in + row) * columns.in * lanes,
           (padded_row * columns.padded() + columns.pad_before) * lanes, columns.in * lanes);
    }
  }
}

}  // namespace

void LoadSamples(const Column& data, std::span<const int64_t> samples, float* group) {
  HWY_DYNAMIC_DISPATCH(LoadSamples)(data, samples, group);
}

void LoadRows(const Column& data, std::span<const int64_t> samples, float* rows) {
  HWY_DYNAMIC_DISPATCH(LoadRows)(data, samples, rows);
}

void RowsToLanes(const float* rows, int64_t samples, int64_t size, float* group) {
  HWY_DYNAMIC_DISPATCH(RowsToLanes)(rows, samples, size, group);
}

void LanesToRows(const float* group, int64_t samples, int64_t size, int64_t pitch, float* rows) {
  HWY_DYNAMIC_DISPATCH(LanesToRows)(group, samples, size, pitch, rows);
}

void Pad(const Window& window, const float* group, float* padded) {
  std::fill_n(padded, window.in_channels * window.rows.padded() * window.columns.padded() * Lanes(),
              0.0F);
  ForEachRow(window, [&](int64_t tight, int64_t loose, int64_t count) {
    std::copy_n(group + tight, count, padded + loose);
  });
}

void Crop(const Window& window, const float* padded, float* group) {
  ForEachRow(window, [&](int64_t tight, int64_t loose, int64_t count) {
    std::copy_n(padded + loose, count, group + tight);
  });
}

}  // namespace ddp::engine::cpu
#endif
