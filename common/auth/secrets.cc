#include "common/auth/secrets.h"

#include <openssl/rand.h>

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>

#include "common/auth/pem.h"
#include "common/base/text.h"
#include "common/os/files.h"

namespace ddp {

Sha256::Sha256() : state_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr);
}

Sha256& Sha256::Add(absl::string_view bytes) {
  EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size());
  return *this;
}

std::string Sha256::Hex() {
  std::string hash(32, '\0');
  EVP_DigestFinal_ex(state_.get(), reinterpret_cast<unsigned char*>(hash.data()), nullptr);
  return absl::BytesToHexString(hash);
}

std::string RandomHex(int bytes) {
  std::string random(bytes, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(random.data()), bytes) != 1) std::abort();
  return absl::BytesToHexString(random);
}

absl::StatusOr<std::string> ParseSecret(absl::string_view text, absl::string_view source) {
  std::string secret = AsciiOf(text);
  absl::StripAsciiWhitespace(&secret);
  const auto fits = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  if (secret.starts_with("ddp_") && secret.size() <= 200 &&
      std::all_of(secret.begin(), secret.end(), fits))
    return secret;
  return BadInput(source, " does not hold a token, which is one word that begins with ddp_. ",
                  "`ddpctl init` and `ddpctl token create` make them.");
}

absl::StatusOr<std::string> ReadCertificates(const std::string& path) {
  DDP_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, 1 << 20));
  std::string pem = AsciiOf(bytes);
  const Certificate first = ParseCertificate(pem);
  if (first == nullptr)
    return BadInput(path, " holds no certificate in PEM form. `ddpctl init` makes one.");
  if (X509_cmp_current_time(X509_get0_notAfter(first.get())) < 0)
    return BadInput(path, " has expired. Remove it, and run `ddpctl init` again.");
  return pem;
}

absl::StatusOr<std::string> ReadKeyOf(const std::string& certificate, const std::string& path) {
  DDP_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, 1 << 20));
  std::string pem = AsciiOf(bytes);
  const Key key = ParseKey(pem);
  if (key == nullptr)
    return BadInput(path, " holds no private key in PEM form without a password.");
  if (X509_check_private_key(ParseCertificate(certificate).get(), key.get()) != 1)
    return BadInput(path, " is the key of another certificate.");
  return pem;
}

}  // namespace ddp
