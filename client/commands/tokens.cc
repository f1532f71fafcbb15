// ddpctl token

#include <iostream>

#include "client/commands/commands.h"
#include "client/ui/table.h"

namespace ddp {

ExitStatus CreateToken(const Context& context, const TokenOptions& options) {
  v1::Token::Role role = v1::Token::unknown;
  v1::Token::Role_Parse(options.role, &role);
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  v1::CreateTokenRequest request;
  request.set_name(Printable(options.name));
  request.set_role(role);
  if (options.max_priority) request.set_max_priority(*options.max_priority);
  if (options.max_workers) request.set_max_workers(*options.max_workers);
  DDP_ASSIGN_OR_RETURN(const v1::Token token, client.CreateToken(request));
  if (token.has_max_priority() != request.has_max_priority() ||
      token.has_max_workers() != request.has_max_workers()) {
    DDP_RETURN_IF_ERROR(client.RevokeToken(options.name).status());
    return BadInput("this coordinator cannot limit a token. Upgrade it.");
  }
  std::cerr << Line("the ", options.role, " token of ", token.name(), " is shown only this once");
  context.Print(token, Line(token.secret()));
  return 0;
}

ExitStatus ListTokens(const Context& context, const NoOptions& /*options*/) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::ListTokensResponse list, client.ListTokens());
  std::vector<Row> rows = {{"NAME", "ROLE", "STATE", "MAX PRIORITY", "MAX WORKERS"}};
  for (const v1::Token& token : list.tokens())
    rows.push_back({token.name(), v1::Token::Role_Name(token.role()),
                    token.revoked() ? "revoked" : "valid",
                    token.has_max_priority() ? absl::StrCat(token.max_priority()) : "",
                    token.has_max_workers() ? absl::StrCat(token.max_workers()) : ""});
  context.Print(list, FormatTable(rows));
  return 0;
}

ExitStatus RevokeToken(const Context& context, const TokenOptions& options) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::Token token, client.RevokeToken(options.name));
  context.Print(token, Line("revoked the token of ", token.name()));
  return 0;
}

}  // namespace ddp
