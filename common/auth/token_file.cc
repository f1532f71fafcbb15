#include "common/auth/token_file.h"

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include "common/auth/secrets.h"
#include "common/base/text.h"
#include "common/os/files.h"

namespace ddp {
namespace {

constexpr char kHeading[] = "ddpctl tokens 1";

}  // namespace

absl::StatusOr<v1::StoredToken> TokenFor(const std::string& name, v1::Token::Role role,
                                         const std::string& secret) {
  const auto fits = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("._@-", c); };
  if (name.empty() || name.size() > 64 || !std::all_of(name.begin(), name.end(), fits))
    return BadInput("a token's name must be 1 to 64 letters, digits or ._@-");
  if (role == v1::Token::unknown || !v1::Token::Role_IsValid(role))
    return BadInput("a token's role must be viewer, user, worker or admin.");
  v1::StoredToken stored;
  stored.mutable_token()->set_name(name);
  stored.mutable_token()->set_role(role);
  stored.set_sha256(Sha256().Add(secret).Hex());
  return stored;
}

absl::StatusOr<std::vector<v1::StoredToken>> ReadTokenFile(const std::string& path) {
  DDP_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, 1 << 20));
  const std::vector<std::string> lines = absl::StrSplit(AsciiOf(bytes), '\n');
  if (absl::StripAsciiWhitespace(lines[0]) != kHeading) {
    return BadInput(path, " does not begin with \"", kHeading,
                    "\". Give the file called tokens that this release's `ddpctl init` writes.");
  }
  std::vector<v1::StoredToken> tokens;
  for (size_t i = 1; i < lines.size(); ++i) {
    const std::vector<std::string> words =
        absl::StrSplit(lines[i], absl::ByAnyChar(" \t"), absl::SkipEmpty());
    if (words.empty() || words[0].starts_with('#')) continue;
    const std::string place = absl::StrCat(path, ":", i + 1);
    if (words.size() != 3 || words[2].size() != 64 ||
        !std::all_of(words[2].begin(), words[2].end(), absl::ascii_isxdigit))
      return BadInput(place, ": expected a name, a role and the token's SHA-256 in hex.");
    v1::Token::Role role = v1::Token::unknown;
    v1::Token::Role_Parse(absl::AsciiStrToLower(words[1]), &role);
    DDP_ASSIGN_OR_RETURN(tokens.emplace_back(), Within(place, TokenFor(words[0], role, "")));
    tokens.back().set_sha256(absl::AsciiStrToLower(words[2]));
  }
  return tokens;
}

std::string FormatTokenFile(const std::vector<v1::StoredToken>& tokens) {
  std::string text = absl::StrCat(kHeading, "\n");
  for (const v1::StoredToken& stored : tokens) {
    absl::StrAppend(&text, stored.token().name(), " ", v1::Token::Role_Name(stored.token().role()),
                    " ", stored.sha256(), "\n");
  }
  return text;
}

}  // namespace ddp
