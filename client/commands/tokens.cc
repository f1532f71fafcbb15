// ddpctl token

#include <iostream>

#include "client/commands/commands.h"
#include "client/ui/table.h"

namespace ddp {

absl::StatusOr<int> CreateToken(const CommandLine& line) {
  v1::Token::Role role = v1::Token::unknown;
  v1::Token::Role_Parse(line.role, &role);
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, Connect(line));
  DDP_ASSIGN_OR_RETURN(const v1::Token token, client.CreateToken(line.token_name, role));
  std::cerr << Line("the ", line.role, " token of ", token.name(), " is shown only this once");
  Print(line, token, Line(token.secret()));
  return 0;
}

absl::StatusOr<int> ListTokens(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, Connect(line));
  DDP_ASSIGN_OR_RETURN(const v1::ListTokensResponse list, client.ListTokens());
  std::vector<Row> rows = {{"NAME", "ROLE", "STATE"}};
  for (const v1::Token& token : list.tokens())
    rows.push_back(
        {token.name(), v1::Token::Role_Name(token.role()), token.revoked() ? "revoked" : "valid"});
  Print(line, list, FormatTable(rows));
  return 0;
}

absl::StatusOr<int> RevokeToken(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, Connect(line));
  DDP_ASSIGN_OR_RETURN(const v1::Token token, client.RevokeToken(line.token_name));
  Print(line, token, Line("revoked the token of ", token.name()));
  return 0;
}

}  // namespace ddp
