#include "common/base/sampler.h"

#include <algorithm>
#include <bit>

namespace ddp {
namespace {

// A Feistel network with very narrow halves is visibly biased, so tiny sets borrow a wider one.
constexpr int kFewestBits = 8;

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

// SplitMix64's output function.
uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

uint64_t Mask(int bits) { return (uint64_t{1} << bits) - 1; }

}  // namespace

uint64_t MixWords(uint64_t key, uint64_t word) { return Mix(Mix(key + kGoldenRatio) + word); }

EpochOrder::EpochOrder(int64_t size, uint64_t seed, int64_t epoch) : size_(size) {
  const int bits = std::max(kFewestBits, static_cast<int>(std::bit_width(size_ - 1)));
  low_bits_ = bits / 2;
  high_bits_ = bits - low_bits_;
  uint64_t state = MixWords(seed, epoch);
  for (uint64_t& key : keys_) key = Mix(state += kGoldenRatio);
}

// The rounds add where the textbook network XORs, because XOR gives only even permutations.
uint64_t EpochOrder::Permute(uint64_t value) const {
  uint64_t low = value & Mask(low_bits_);
  uint64_t high = value >> low_bits_;
  for (int round = 0; round < kRounds; round += 2) {
    high = (high + Mix(low ^ keys_[round])) & Mask(high_bits_);
    low = (low + Mix(high ^ keys_[round + 1])) & Mask(low_bits_);
  }
  return high << low_bits_ | low;
}

int64_t EpochOrder::SampleAt(int64_t position) const {
  // Following the cycle until it re-enters [0, size) restricts a permutation to that set.
  auto value = static_cast<uint64_t>(position);
  do {
    value = Permute(value);
  } while (value >= size_);
  return static_cast<int64_t>(value);
}

}  // namespace ddp
