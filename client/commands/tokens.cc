// ddpctl token

#include <iostream>

#include "client/commands/commands.h"
#include "client/ui/table.h"

namespace ddp {

ExitStatus CreateToken(const Context& context, const TokenOptions& options) {
  v1::Token::Role role = v1::Token::unknown;
  v1::Token::Role_Parse(options.role, &role);
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::Token token, client.CreateToken(options.name, role));
  std::cerr << Line("the ", options.role, " token of ", token.name(), " is shown only this once");
  context.Print(token, Line(token.secret()));
  return 0;
}

ExitStatus ListTokens(const Context& context, const NoOptions& /*options*/) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::ListTokensResponse list, client.ListTokens());
  std::vector<Row> rows = {{"NAME", "ROLE", "STATE"}};
  for (const v1::Token& token : list.tokens())
    rows.push_back(
        {token.name(), v1::Token::Role_Name(token.role()), token.revoked() ? "revoked" : "valid"});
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
