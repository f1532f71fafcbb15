#include "worker/engine/backend/cpu/kernels/moves.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/moves.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/elements-inl.h"
#include "worker/engine/backend/cpu/kernels/sums-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

void Add(const float* a, const float* b, int64_t count, float* out) {
  ForEachFloat(count, [=](auto tag, int64_t i) HWY_ATTR {
    hn::StoreU(hn::LoadU(tag, a + i) + hn::LoadU(tag, b + i), tag, out + i);
  });
}

void AddToSiblings(const float* sums, int64_t count, float* own, Siblings siblings) {
  ForEachFloat(count, [=](auto tag, int64_t i)
                          HWY_ATTR { StoreSum(hn::LoadU(tag, sums + i), tag, own + i, siblings); });
}

void Convert(Elements from, int64_t count, Elements to) { CopyElements(from, count, to); }

void ConvertRows(Elements from, int64_t from_pitch, int64_t rows, int64_t columns, Elements to,
                 int64_t to_pitch) {
  constexpr int64_t kRowsAhead = 8;
  for (int64_t row = 0; row < rows; ++row, from = from + from_pitch, to = to + to_pitch) {
    for (int64_t at = 0; at < columns; at += 16) {
      __builtin_prefetch((from + (kRowsAhead * from_pitch + at)).data);
      __builtin_prefetch((to + (kRowsAhead * to_pitch + at)).data, 1);
    }
    CopyElements(from, columns, to);
  }
}

void PlaceFrom(int64_t axis, const Strided& source, const float* from, const Strided& target,
               bool adds, float* to) {
  const int64_t size = source.shape[axis];
  const int64_t read = source.strides[axis];
  const int64_t write = target.strides[axis];
  if (axis + 1 < source.rank()) {
    for (int64_t i = 0; i < size; ++i)
      PlaceFrom(axis + 1, source, from + i * read, target, adds, to + i * write);
  } else if (read == 1 && write == 1) {
    adds ? Add(to, from, size, to) : Copy(from, size, to);
  } else {
    for (int64_t i = 0; i < size; ++i)
      to[i * write] = adds ? to[i * write] + from[i * read] : from[i * read];
  }
}

void PlacePart(const Strided& source, const float* from, const Strided& target, bool adds,
               float* to) {
  PlaceFrom(0, source, from + source.offset, target, adds, to + target.offset);
}

// By halves, so that the rounding error of a long sum grows slowly.
float SumRun(Elements x, int64_t count) {
  if (count <= 1024)
    return SumOver(count, [=](auto tag, int64_t i) HWY_ATTR { return Read(tag, x, i); });
  return SumRun(x, count / 2) + SumRun(x + count / 2, count - count / 2);
}

void SumSlab(const Slab& slab, Elements x, float* y) {
  constexpr int64_t kRowsAtOnce = 8;
  const int64_t inner = slab.inner;
  for (int64_t outer = 0; outer < slab.outer; ++outer, x = x + slab.length * inner, y += inner) {
    if (inner == 1) {
      *y = SumRun(x, slab.length);
      continue;
    }
    for (int64_t first = 0; first < slab.length; first += kRowsAtOnce) {
      const int64_t end = std::min(first + kRowsAtOnce, slab.length);
      ForEachFloat(inner, [=](auto tag, int64_t i) HWY_ATTR {
        auto sum = hn::Zero(tag);
        for (int64_t row = first; row < end; ++row) sum = sum + Read(tag, x, row * inner + i);
        hn::StoreU(first == 0 ? sum : sum + hn::LoadU(tag, y + i), tag, y + i);
      });
    }
  }
}

void ResampleSlab(const Slab& slab, const Taps& taps, const float* x, float* y) {
  const int64_t inner = slab.inner;
  for (int64_t outer = 0; outer < slab.outer; ++outer, x += slab.length * inner) {
    for (const std::vector<Tap>& window : taps) {
      ForEachFloat(inner, [&](auto tag, int64_t i) HWY_ATTR {
        auto sum = hn::Zero(tag);
        for (const Tap& tap : window)
          sum = Fma(hn::Set(tag, tap.weight), hn::LoadU(tag, x + tap.source * inner + i), sum);
        hn::StoreU(sum, tag, y + i);
      });
      y += inner;
    }
  }
}

// Calls visit(place among the picked, place in the table or -1, count) for runs with one index.
template <typename Visit>
HWY_INLINE void ForEachPick(const Slab& slab, const Strided& picks, const float* indices,
                            const Visit& visit) {
  const int64_t run = picks.strides[2] == 0 ? slab.inner : 1;
  const auto length = static_cast<float>(slab.length);
  for (int64_t outer = 0, at = 0; outer < slab.outer; ++outer) {
    for (int64_t pick = 0; pick < picks.shape[1]; ++pick) {
      for (int64_t i = 0; i < slab.inner; i += run, at += run) {
        const float index = indices[picks.offset + outer * picks.strides[0] +
                                    pick * picks.strides[1] + i * picks.strides[2]];
        const bool valid = index >= -length && index < length;
        const int64_t row = valid ? (static_cast<int64_t>(index) + slab.length) % slab.length : 0;
        visit(at, valid ? (outer * slab.length + row) * slab.inner + i : -1, run);
      }
    }
  }
}

void GatherSlab(const Slab& slab, const Strided& picks, const float* table, const float* indices,
                float* y) {
  ForEachPick(slab, picks, indices, [&](int64_t at, int64_t from, int64_t count) HWY_ATTR {
    from < 0 ? Fill(NAN, count, y + at) : Copy(table + from, count, y + at);
  });
}

void ScatterSlab(const Slab& slab, const Strided& picks, Fn combine, const float* updates,
                 const float* indices, float* table) {
  std::fill_n(table, slab.outer * slab.length * slab.inner, NeutralOf(combine));
  ForEachPick(slab, picks, indices, [&](int64_t at, int64_t to, int64_t count) HWY_ATTR {
    if (to < 0) return;
    if (combine == Fn::kAdd) return Add(table + to, updates + at, count, table + to);
    for (int64_t i = 0; i < count; ++i)
      table[to + i] = EvaluateBasic(combine, table[to + i], updates[at + i], 0.0F);
  });
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(Add);
HWY_EXPORT(AddToSiblings);
HWY_EXPORT(Convert);
HWY_EXPORT(ConvertRows);
HWY_EXPORT(PlacePart);
HWY_EXPORT(SumSlab);
HWY_EXPORT(ResampleSlab);
HWY_EXPORT(GatherSlab);
HWY_EXPORT(ScatterSlab);

void Add(const float* a, const float* b, int64_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(Add)(a, b, count, out);
}

void AddToSiblings(const float* sums, int64_t count, float* own, Siblings siblings) {
  HWY_DYNAMIC_DISPATCH(AddToSiblings)(sums, count, own, siblings);
}

void Convert(Elements from, int64_t count, Elements to) {
  HWY_DYNAMIC_DISPATCH(Convert)(from, count, to);
}

void ConvertRows(Elements from, int64_t from_pitch, int64_t rows, int64_t columns, Elements to,
                 int64_t to_pitch) {
  HWY_DYNAMIC_DISPATCH(ConvertRows)(from, from_pitch, rows, columns, to, to_pitch);
}

void PlacePart(const Strided& source, const float* from, const Strided& target, bool adds,
               float* to) {
  HWY_DYNAMIC_DISPATCH(PlacePart)(source, from, target, adds, to);
}

void SumSlab(const Slab& slab, Elements x, float* y) { HWY_DYNAMIC_DISPATCH(SumSlab)(slab, x, y); }

void ResampleSlab(const Slab& slab, const Taps& taps, const float* x, float* y) {
  HWY_DYNAMIC_DISPATCH(ResampleSlab)(slab, taps, x, y);
}

void GatherSlab(const Slab& slab, const Strided& picks, const float* table, const float* indices,
                float* y) {
  HWY_DYNAMIC_DISPATCH(GatherSlab)(slab, picks, table, indices, y);
}

void ScatterSlab(const Slab& slab, const Strided& picks, Fn combine, const float* updates,
                 const float* indices, float* table) {
  HWY_DYNAMIC_DISPATCH(ScatterSlab)(slab, picks, combine, updates, indices, table);
}

}  // namespace ddp::engine::cpu
#endif
