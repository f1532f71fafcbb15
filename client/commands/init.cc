// ddpctl init: makes those of a cluster's certificates and first tokens that a folder lacks.

#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <filesystem>

#include <absl/strings/ascii.h>

#include "client/commands/certificates.h"
#include "client/commands/commands.h"
#include "client/ui/table.h"
#include "common/auth/token_file.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::vector<std::string>> HostsOf(const InitOptions& options) {
  std::vector<std::string> hosts = options.hosts;
  const auto fits = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
  };
  for (const std::string& host : hosts) {
    if (host.empty() || host.size() > 253 ||
        !(IsIpAddress(host) || std::all_of(host.begin(), host.end(), fits)))
      return BadInput("--host ", Quoted(host),
                      " is no host name or IP address. Give it without a port or https://.");
  }
  if (char own[HOST_NAME_MAX + 1] = {}; hosts.empty() && gethostname(own, HOST_NAME_MAX) == 0)
    hosts.emplace_back(own);
  hosts.insert(hosts.end(), {"localhost", "127.0.0.1", "::1"});
  return hosts;
}

class Maker {
 public:
  explicit Maker(const std::string& folder) : folder_(fs::absolute(folder)) {}

  absl::Status MakeCertificates(const std::vector<std::string>& hosts,
                                const std::vector<std::string>& asked) {
    if (Has("coordinator.pem") && Has("coordinator.key") && Has("ca.pem")) {
      DDP_ASSIGN_OR_RETURN(const std::string pem, ReadCertificates(PathOf("coordinator.pem")));
      for (const std::string& host : asked) {
        if (!IsValidFor(ParseCertificate(pem), host))
          return BadInput(PathOf("coordinator.pem"), " is not for ", host,
                          ". Remove it, and run this again with every --host.");
      }
      return absl::OkStatus();
    }
    if (!Has("ca.pem")) {
      if (Has("ca.key"))
        return BadInput(PathOf("ca.pem"),
                        " is missing. Restore it or, for a new authority, remove ca.key too.");
      const Key key = NewKey();
      DDP_RETURN_IF_ERROR(
          Write("ca.key", PemOf(key), "signs certificates; keep it off the cluster"));
      DDP_RETURN_IF_ERROR(Write("ca.pem", PemOf(NewAuthority(key)), "everyone's --ca"));
    }
    DDP_ASSIGN_OR_RETURN(const std::string authority, ReadCertificates(PathOf("ca.pem")));
    DDP_ASSIGN_OR_RETURN(const std::string signer, ReadKeyOf(authority, PathOf("ca.key")));
    const Key key = NewKey();
    DDP_ASSIGN_OR_RETURN(
        const Certificate made,
        NewServerCertificate(key, hosts, ParseCertificate(authority), ParseKey(signer)));
    DDP_RETURN_IF_ERROR(Write("coordinator.key", PemOf(key), "the coordinator's --tls-key"));
    return Write("coordinator.pem", PemOf(made), "the coordinator's --tls-cert");
  }

  // A token's file may be moved away. Only its line in `tokens` says whether it exists.
  absl::Status MakeTokens() {
    std::vector<v1::StoredToken> tokens;
    if (Has("tokens")) {
      DDP_ASSIGN_OR_RETURN(tokens, ReadTokenFile(PathOf("tokens")));
    }
    const size_t before = tokens.size();
    for (const auto role :
         {v1::Token::admin, v1::Token::user, v1::Token::viewer, v1::Token::worker}) {
      if (std::any_of(tokens.begin(), tokens.end(),
                      [&](const auto& one) { return one.token().role() == role; }))
        continue;
      const std::string& name = v1::Token::Role_Name(role);
      const std::string secret = NewSecret();
      DDP_ASSIGN_OR_RETURN(tokens.emplace_back(), TokenFor(name, role, secret));
      DDP_RETURN_IF_ERROR(
          Write(name + ".token", secret + "\n", "--token-file, with the role " + name));
    }
    if (tokens.size() == before) return absl::OkStatus();
    return Write("tokens", FormatTokenFile(tokens), "the coordinator's --tokens: only hashes");
  }

  std::vector<Row> rows = {{"FILE", "IS"}};
  v1::ParcelReceipt written;

 private:
  std::string PathOf(const std::string& name) const { return folder_ / name; }
  bool Has(const std::string& name) const { return access(PathOf(name).c_str(), F_OK) == 0; }

  absl::Status Write(const std::string& name, const std::string& content,
                     const std::string& purpose) {
    const absl::string_view whole = content;
    DDP_RETURN_IF_ERROR(
        WriteFileAtomically(PathOf(name), PathOf(".draft-" + RandomHex(8)), {&whole, 1}));
    if (name.ends_with(".pem")) chmod(PathOf(name).c_str(), 0644);
    rows.push_back({PathOf(name), purpose});
    v1::ParcelReceipt::File& file = *written.add_files();
    file.set_name(PathOf(name));
    file.set_bytes(std::ssize(content));
    return absl::OkStatus();
  }

  fs::path folder_;
};

}  // namespace

ExitStatus Init(const Context& context, const InitOptions& options) {
  DDP_ASSIGN_OR_RETURN(const std::vector<std::string> hosts, HostsOf(options));
  std::error_code ignored;
  fs::create_directories(options.folder, ignored);
  if (options.folder.empty()) return BadInput("name a folder for the files.");
  umask(0077);
  Maker maker(options.folder);
  DDP_RETURN_IF_ERROR(maker.MakeCertificates(hosts, options.hosts));
  DDP_RETURN_IF_ERROR(maker.MakeTokens());
  context.Print(maker.written, maker.rows.size() > 1
                                   ? FormatTable(maker.rows)
                                   : Line(options.folder, " has all of its files"));
  return 0;
}

}  // namespace ddp
