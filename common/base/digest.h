#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include <absl/strings/string_view.h>

struct XXH3_state_s;

namespace ddp {

// XXH3-128 of a sequence of parts. It detects accidents, not forgery.
class Digest {
 public:
  Digest();

  // A part is hashed with its length, so the borders between parts count.
  Digest& Add(std::span<const std::byte> part);
  Digest& Add(absl::string_view part) { return Add(std::as_bytes(std::span(part))); }

  // Without its length, so that a long text can come in pieces.
  Digest& Continue(absl::string_view piece);

  // 32 hex digits.
  std::string Hex() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

// 64 bits from the operating system.
uint64_t RandomBits();

}  // namespace ddp
