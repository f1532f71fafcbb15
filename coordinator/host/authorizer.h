#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "common/base/status.h"
#include "ddp/v1/job_service.pb.h"

namespace ddp::coordinator {

struct Caller {
  std::string name;
  v1::Token::Role role = v1::Token::admin;
  std::string sha256;
  std::optional<int> max_priority;
  std::optional<int> max_workers;
};

// Who may do what. Without tokens, anyone may do anything. Thread-safe.
class Authorizer {
 public:
  using Save = std::function<absl::Status(const v1::StoredToken&)>;

  Authorizer() = default;
  // Of two tokens with one hash, the later stands.
  Authorizer(const std::vector<v1::StoredToken>& tokens, Save save);

  bool is_open() const { return !save_; }

  // `authorization` is the header's value. Without `least`, any valid token will do.
  absl::StatusOr<Caller> Admit(absl::string_view authorization,
                               v1::Token::Role least = v1::Token::unknown) const;
  // OK until the token is revoked.
  absl::Status Confirm(const Caller& caller) const;

  absl::StatusOr<v1::Token> Create(const v1::CreateTokenRequest& request, double now);
  absl::StatusOr<v1::Token> Revoke(const std::string& name);
  absl::StatusOr<v1::ListTokensResponse> List() const;

 private:
  absl::Status CheckSecured() const;
  absl::Status Keep(const v1::StoredToken& token);

  const Save save_;
  std::mutex changing_;  // Held while saving, which `mutex_` never is.
  mutable std::mutex mutex_;
  std::map<std::string, v1::StoredToken> by_hash_;
};

// Only its owner and admins may change a job or take its results.
absl::Status CheckOwns(const Caller& caller, const v1::Job& job);

}  // namespace ddp::coordinator
