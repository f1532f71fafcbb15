#pragma once

#include <openssl/pem.h>

#include <memory>
#include <string>

// OpenSSL's objects, to and from text. A parser gives null for anything else.

namespace ddp {

using Certificate = std::shared_ptr<X509>;
using Key = std::shared_ptr<EVP_PKEY>;
using Bio = std::unique_ptr<BIO, decltype(&BIO_free)>;

inline Bio ReaderOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

inline Certificate ParseCertificate(const std::string& pem) {
  return {PEM_read_bio_X509(ReaderOf(pem).get(), nullptr, nullptr, nullptr), X509_free};
}

inline Key ParseKey(const std::string& pem) {
  const auto no_password = [](char*, int, int, void*) { return -1; };
  return {PEM_read_bio_PrivateKey(ReaderOf(pem).get(), nullptr, no_password, nullptr),
          EVP_PKEY_free};
}

template <typename Write>
std::string Written(const Write& write) {
  const Bio memory(BIO_new(BIO_s_mem()), BIO_free);
  write(memory.get());
  char* text = nullptr;
  const size_t size = BIO_get_mem_data(memory.get(), &text);
  return {text, size};
}

inline std::string PemOf(const Certificate& certificate) {
  return Written([&](BIO* out) { PEM_write_bio_X509(out, certificate.get()); });
}

inline std::string PemOf(const Key& key) {
  return Written([&](BIO* out) {
    PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  });
}

}  // namespace ddp
