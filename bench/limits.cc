// Prints what two threads can do in a second: multiply-adds in registers, and a sum in memory.

#include <iostream>
#include <thread>
#include <vector>

#include "common/base/stopwatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/limits.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

// Both return the work that they did.
double MultiplyInRegisters(std::vector<float>& values) {
  constexpr int kRounds = 10'000'000;
  const float* at = values.data();
  Tile<6, 2> tile([&](int r, int c) HWY_ATTR { return Splat(at[2 * r + c]); });
  const Vector factor = Load(at);
  for (int round = 0; round < kRounds; ++round)
    tile.ForEach([&](int, int, Vector& sum) HWY_ATTR { sum = hn::MulAdd(factor, factor, sum); });
  tile.ForEach([&](int, int, Vector sum) HWY_ATTR { AddTo(sum, values.data()); });
  return 2.0 * kRounds * 12 * kLanes;
}

double AddInMemory(std::vector<float>& values) {
  const int64_t half = std::ssize(values) / 2;
  for (int64_t i = 0; i < half; i += kLanes) AddTo(Load(&values[half + i]), &values[i]);
  return 3.0 * sizeof(float) * static_cast<double>(half);
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {
namespace {

HWY_EXPORT(MultiplyInRegisters);
HWY_EXPORT(AddInMemory);

double BestRate(double (*work)(std::vector<float>&)) {
  std::vector<std::vector<float>> values(2, std::vector<float>(size_t{1} << 26));
  double best = 0;
  for (int attempt = 0; attempt < 15; ++attempt) {
    const Stopwatch watch;
    std::thread other(work, std::ref(values[1]));
    const double amount = work(values[0]);
    other.join();
    best = std::max(best, 2 * amount / watch.Seconds());
  }
  return best;
}

void Report() {
  std::cout << R"({"flops": )" << BestRate([](auto& values) {
    return HWY_DYNAMIC_DISPATCH(MultiplyInRegisters)(values);
  }) << R"(, "bytes": )"
            << BestRate([](auto& values) { return HWY_DYNAMIC_DISPATCH(AddInMemory)(values); })
            << "}\n";
}

}  // namespace
}  // namespace ddp::engine::cpu

int main() { ddp::engine::cpu::Report(); }
#endif
