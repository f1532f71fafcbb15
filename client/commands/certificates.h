#pragma once

#include <vector>

#include "common/auth/pem.h"
#include "common/base/status.h"

namespace ddp {

Key NewKey();

Certificate NewAuthority(const Key& key);

// For a server with these host names and IP addresses.
absl::StatusOr<Certificate> NewServerCertificate(const Key& key,
                                                 const std::vector<std::string>& hosts,
                                                 const Certificate& authority,
                                                 const Key& authority_key);

bool IsValidFor(const Certificate& certificate, const std::string& host);

}  // namespace ddp
