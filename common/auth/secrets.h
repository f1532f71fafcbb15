#pragma once

#include <memory>
#include <string>

#include "common/base/status.h"

struct evp_md_ctx_st;

namespace ddp {

// Unlike Digest, it withstands forgery.
class Sha256 {
 public:
  Sha256();

  Sha256& Add(absl::string_view bytes);
  // Ends the hash.
  std::string Hex();

 private:
  std::shared_ptr<evp_md_ctx_st> state_;
};

// Twice `bytes` hex digits, which nobody can guess.
std::string RandomHex(int bytes);

// The secret of a new token.
inline std::string NewSecret() { return "ddp_" + RandomHex(24); }

// A token as a file or a variable holds it, without the marks that editors add. No error shows it.
absl::StatusOr<std::string> ParseSecret(absl::string_view text, absl::string_view source);

// These return the file's PEM text, once it is known to be usable.
absl::StatusOr<std::string> ReadCertificates(const std::string& path);
absl::StatusOr<std::string> ReadKeyOf(const std::string& certificate, const std::string& path);

}  // namespace ddp
