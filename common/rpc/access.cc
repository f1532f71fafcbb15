#include "common/rpc/access.h"

#include <absl/strings/match.h>

#include "common/auth/secrets.h"
#include "common/os/files.h"

namespace ddp {

absl::StatusOr<Route> Route::To(const CoordinatorAccess& access) {
  Route route;
  DDP_ASSIGN_OR_RETURN(route.endpoint,
                       Within("--coordinator", ParseEndpoint(access.address, kDefaultRpcPort)));
  if (!access.ca_file.empty()) {
    DDP_ASSIGN_OR_RETURN(route.ca, Within("--ca", ReadCertificates(access.ca_file)));
  }
  if (access.token_file.starts_with("ddp_") &&
      access.token_file.find_first_of("./") == std::string::npos)
    return BadInput(
        "--token-file takes the path of a file. To give the token itself, set DDP_TOKEN.");
  if (!access.token_file.empty()) {
    DDP_ASSIGN_OR_RETURN(const std::string text,
                         Within("--token-file", ReadFile(access.token_file, 4096)));
    DDP_ASSIGN_OR_RETURN(route.token, ParseSecret(text, access.token_file));
  } else if (const char* text = std::getenv("DDP_TOKEN"); text != nullptr && *text != '\0') {
    DDP_ASSIGN_OR_RETURN(route.token, ParseSecret(text, "DDP_TOKEN"));
  }
  return route;
}

std::string Route::Diagnose(absl::string_view failure) const {
  if (absl::StrContains(failure, "is not in peer certificate"))
    return absl::StrCat("its certificate is not for ", endpoint.host,
                        ". Use a name that `ddpctl init --host` was given");
  if (absl::StrContains(failure, "andshake") && uses_tls())
    return "TLS failed. Give its cluster's ca.pem with --ca or, if it has no TLS, give neither "
           "--ca nor a token";
  if (absl::StrContains(failure, "Socket closed") || absl::StrContains(failure, "reset by peer"))
    return uses_tls() ? "" : "it hung up. If it uses TLS, give --ca and --token-file";
  return "";
}

}  // namespace ddp
