#pragma once

#include <vector>

#include "common/base/status.h"
#include "ddp/v1/token.pb.h"

// A cluster's first tokens: a heading with the format's version, then "NAME ROLE SHA256" lines.

namespace ddp {

absl::StatusOr<std::vector<v1::StoredToken>> ReadTokenFile(const std::string& path);
std::string FormatTokenFile(const std::vector<v1::StoredToken>& tokens);

// Checks the name and the role. Only the secret's hash is in the result.
absl::StatusOr<v1::StoredToken> TokenFor(const std::string& name, v1::Token::Role role,
                                         const std::string& secret);

}  // namespace ddp
