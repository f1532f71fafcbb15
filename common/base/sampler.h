#pragma once

#include <array>
#include <cstdint>

namespace ddp {

// Random bits that depend on the two words alone. The result may serve as the next key.
uint64_t MixWords(uint64_t key, uint64_t word);

// The order of one epoch: a permutation of [0, size) that depends on (seed, epoch) alone.
// It uses only 64-bit integer arithmetic, so every compiler gives the same order, and any
// position costs O(1) time and memory.
class EpochOrder {
 public:
  EpochOrder(int64_t size, uint64_t seed, int64_t epoch);

  int64_t SampleAt(int64_t position) const;

 private:
  static constexpr int kRounds = 12;

  uint64_t Permute(uint64_t value) const;

  uint64_t size_;
  int low_bits_;
  int high_bits_;
  std::array<uint64_t, kRounds> keys_{};
};

}  // namespace ddp
