#include "common/base/digest.h"

#include <random>

#include <absl/strings/str_format.h>
#include <xxhash.h>

namespace ddp {

Digest::Digest() : state_(XXH3_createState(), XXH3_freeState) { XXH3_128bits_reset(state_.get()); }

Digest& Digest::Add(std::span<const std::byte> part) {
  const uint64_t size = part.size();
  XXH3_128bits_update(state_.get(), &size, sizeof size);
  XXH3_128bits_update(state_.get(), part.data(), part.size());
  return *this;
}

Digest& Digest::Continue(absl::string_view piece) {
  XXH3_128bits_update(state_.get(), piece.data(), piece.size());
  return *this;
}

std::string Digest::Hex() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return absl::StrFormat("%016x%016x", hash.high64, hash.low64);
}

uint64_t RandomBits() {
  std::random_device source("/dev/urandom");
  return uint64_t{source()} << 32 | source();
}

}  // namespace ddp
