#include "client/commands/certificates.h"

#include <openssl/x509v3.h>

#include <absl/strings/str_join.h>

#include "common/base/digest.h"
#include "common/net/endpoint.h"

namespace ddp {
namespace {

constexpr int kAuthorityDays = 3650;
constexpr int kServerDays = 820;  // Apple's systems refuse more than 825.

using Extensions = std::vector<std::pair<int, std::string>>;

// Without an `issuer`, it is its own. Null on failure.
Certificate Issue(const std::string& name, const Key& key, int days, X509* issuer,
                  const Key& signer, Extensions extensions) {
  const Certificate made(X509_new(), X509_free);
  X509* subject = made.get();
  if (issuer == nullptr) issuer = subject;
  X509_set_version(subject, X509_VERSION_3);
  ASN1_INTEGER_set_uint64(X509_get_serialNumber(subject), RandomBits() | 1);
  X509_time_adj_ex(X509_getm_notBefore(subject), -1, 0, nullptr);  // Clocks differ.
  X509_time_adj_ex(X509_getm_notAfter(subject), days, 0, nullptr);
  X509_NAME_add_entry_by_txt(X509_get_subject_name(subject), "CN", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0);
  X509_set_issuer_name(subject, X509_get_subject_name(issuer));
  X509_set_pubkey(subject, key.get());
  X509V3_CTX context = {};
  X509V3_set_ctx(&context, issuer, subject, nullptr, nullptr, 0);
  extensions.insert(extensions.end(), {{NID_subject_key_identifier, "hash"},
                                       {NID_authority_key_identifier, "keyid"}});
  for (const auto& [kind, value] : extensions) {
    X509_EXTENSION* extension = X509V3_EXT_conf_nid(nullptr, &context, kind, value.c_str());
    if (extension == nullptr) return nullptr;
    X509_add_ext(subject, extension, -1);
    X509_EXTENSION_free(extension);
  }
  return X509_sign(subject, signer.get(), EVP_sha256()) > 0 ? made : nullptr;
}

}  // namespace

Key NewKey() { return {EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free}; }

Certificate NewAuthority(const Key& key) {
  return Issue(absl::StrCat("ddpctl authority ", absl::Hex(RandomBits())), key, kAuthorityDays,
               nullptr, key,
               {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                {NID_key_usage, "critical,keyCertSign"}});
}

absl::StatusOr<Certificate> NewServerCertificate(const Key& key,
                                                 const std::vector<std::string>& hosts,
                                                 const Certificate& authority,
                                                 const Key& authority_key) {
  const auto format = [](std::string* out, const std::string& host) {
    absl::StrAppend(out, IsIpAddress(host) ? "IP:" : "DNS:", host);
  };
  const Certificate made =
      Issue("ddp-coordinator", key, kServerDays, authority.get(), authority_key,
            {{NID_basic_constraints, "critical,CA:FALSE"},
             {NID_key_usage, "critical,digitalSignature"},
             {NID_ext_key_usage, "serverAuth"},
             {NID_subject_alt_name, absl::StrJoin(hosts, ",", format)}});
  if (made == nullptr) return BadInput("OpenSSL could not sign a certificate with this authority.");
  return made;
}

bool IsValidFor(const Certificate& certificate, const std::string& host) {
  return (IsIpAddress(host)
              ? X509_check_ip_asc(certificate.get(), host.c_str(), 0)
              : X509_check_host(certificate.get(), host.data(), host.size(), 0, nullptr)) == 1;
}

}  // namespace ddp
