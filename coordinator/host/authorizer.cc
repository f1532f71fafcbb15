#include "coordinator/host/authorizer.h"

#include <algorithm>

#include <absl/strings/match.h>

#include "common/auth/secrets.h"
#include "common/auth/token_file.h"
#include "common/base/text.h"

namespace ddp::coordinator {
namespace {

using Token = v1::Token;

absl::Status Unknown() {
  return absl::UnauthenticatedError("the token is wrong or revoked. Ask an admin for a new one.");
}

// No person's token works as a worker's, so none has a reason to lie on a worker's disk.
bool Covers(Token::Role role, Token::Role least) {
  return least == Token::unknown ||
         (role == Token::worker || least == Token::worker ? role == least : role >= least);
}

}  // namespace

Authorizer::Authorizer(const std::vector<v1::StoredToken>& tokens, Save save)
    : save_(std::move(save)) {
  for (const v1::StoredToken& token : tokens) by_hash_[token.sha256()] = token;
}

absl::StatusOr<Caller> Authorizer::Admit(absl::string_view authorization, Token::Role least) const {
  if (is_open()) return Caller();
  constexpr absl::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) {
    return absl::UnauthenticatedError(
        "this coordinator needs a token. Give --token-file or DDP_TOKEN, or send Authorization: "
        "Bearer TOKEN.");
  }
  // Timing can tell only of the hash, which is of no use.
  const std::string hash = Sha256().Add(authorization.substr(kScheme.size())).Hex();
  const std::lock_guard lock(mutex_);
  const auto found = by_hash_.find(hash);
  if (found == by_hash_.end() || found->second.token().revoked()) return Unknown();
  const Token& token = found->second.token();
  Caller caller = {token.name(), token.role(), hash};
  if (token.has_max_priority()) caller.max_priority = token.max_priority();
  if (token.has_max_workers()) caller.max_workers = token.max_workers();
  if (Covers(token.role(), least)) return caller;
  return absl::PermissionDeniedError(absl::StrCat("this needs a token with the role ",
                                                  Token::Role_Name(least), ", and ", token.name(),
                                                  "'s is ", Token::Role_Name(token.role()), "."));
}

absl::Status Authorizer::Confirm(const Caller& caller) const {
  if (is_open()) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  const auto found = by_hash_.find(caller.sha256);
  return found == by_hash_.end() || found->second.token().revoked() ? Unknown() : absl::OkStatus();
}

absl::Status Authorizer::CheckSecured() const {
  if (!is_open()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this coordinator has no tokens. Run `ddpctl init`, and start it with --tokens.");
}

absl::Status Authorizer::Keep(const v1::StoredToken& token) {
  DDP_RETURN_IF_ERROR(save_(token));
  const std::lock_guard lock(mutex_);
  by_hash_[token.sha256()] = token;
  return absl::OkStatus();
}

absl::StatusOr<Token> Authorizer::Create(const v1::CreateTokenRequest& request, double now) {
  DDP_RETURN_IF_ERROR(CheckSecured());
  const std::lock_guard lock(changing_);
  const std::string secret = NewSecret();
  DDP_ASSIGN_OR_RETURN(v1::StoredToken stored, TokenFor(request.name(), request.role(), secret));
  for (const auto& [hash, other] : by_hash_) {
    if (other.token().name() == request.name() && !other.token().revoked())
      return absl::AlreadyExistsError(request.name() +
                                      " has a token. Revoke it first, or choose another name.");
  }
  if ((request.has_max_priority() || request.has_max_workers()) && request.role() != Token::user)
    return BadInput("only a user's token can have limits. Remove them, or give the role user.");
  if (request.has_max_workers() && request.max_workers() < 1)
    return BadInput("max_workers is below 1. Give 1 or more, or no limit.");
  if (request.has_max_priority()) stored.mutable_token()->set_max_priority(request.max_priority());
  if (request.has_max_workers()) stored.mutable_token()->set_max_workers(request.max_workers());
  stored.mutable_token()->set_create_time(now);
  DDP_RETURN_IF_ERROR(Keep(stored));
  stored.mutable_token()->set_secret(secret);
  return stored.token();
}

absl::StatusOr<Token> Authorizer::Revoke(const std::string& name) {
  DDP_RETURN_IF_ERROR(CheckSecured());
  const std::lock_guard lock(changing_);
  std::vector<v1::StoredToken> named;
  bool admin_remains = false;
  for (const auto& [hash, stored] : by_hash_) {
    const Token& token = stored.token();
    if (token.name() == name) named.push_back(stored);
    admin_remains |= token.name() != name && token.role() == Token::admin && !token.revoked();
  }
  if (named.empty())
    return absl::NotFoundError(
        "there is no token of that name. `ddpctl token list` shows the names.");
  if (!admin_remains)
    return absl::FailedPreconditionError("that is the last admin's token. Create another first.");
  for (v1::StoredToken& stored : named) {
    stored.mutable_token()->set_revoked(true);
    DDP_RETURN_IF_ERROR(Keep(stored));
  }
  return named.back().token();
}

absl::StatusOr<v1::ListTokensResponse> Authorizer::List() const {
  DDP_RETURN_IF_ERROR(CheckSecured());
  v1::ListTokensResponse list;
  const std::lock_guard lock(mutex_);
  for (const auto& [hash, stored] : by_hash_) *list.add_tokens() = stored.token();
  std::sort(list.mutable_tokens()->begin(), list.mutable_tokens()->end(),
            [](const Token& a, const Token& b) {
              return std::pair(a.name(), a.create_time()) < std::pair(b.name(), b.create_time());
            });
  return list;
}

absl::Status CheckOwns(const Caller& caller, const v1::Job& job) {
  if (caller.role == Token::admin || caller.name == job.owner()) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat("job ", job.id(), " belongs to ",
                                                  Quoted(job.owner()), ". Ask them, or an admin."));
}

}  // namespace ddp::coordinator
