#include "common/storage/s3_settings.h"

#include <unistd.h>

#include <sstream>

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>
#include <boost/property_tree/ini_parser.hpp>

#include "common/base/text.h"
#include "common/os/files.h"

namespace ddp {
namespace {

using Profile = std::map<std::string, std::string>;

std::string FirstSet(std::initializer_list<const char*> variables) {
  for (const char* name : variables) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return std::string(absl::StripAsciiWhitespace(value));
  }
  return "";
}

// No message has a line of the file, since any may be a secret.
absl::StatusOr<Profile> ReadProfile(const std::string& file, bool must_exist) {
  const std::string chosen = FirstSet({"AWS_PROFILE"});
  const std::string name = chosen.empty() ? "default" : chosen;
  if (!must_exist && chosen.empty() && access(file.c_str(), R_OK) != 0) return Profile();
  DDP_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file, 1 << 20));
  boost::property_tree::ptree sections;
  try {
    std::istringstream text(AsciiOf(bytes));
    boost::property_tree::read_ini(text, sections);
  } catch (const boost::property_tree::ini_parser_error& error) {
    return BadInput(file, ":", error.line(), ": ", error.message(),
                    ". Write [default], and then lines like aws_access_key_id = VALUE.");
  }
  const auto section = sections.find(name);
  if (section == sections.not_found()) {
    if (!must_exist && chosen.empty()) return Profile();
    return BadInput(file, " has no section [", Printable(name),
                    "]. Add it, or name another with AWS_PROFILE.");
  }
  Profile profile;
  for (const auto& [key, value] : section->second)
    profile[absl::AsciiStrToLower(key)] = value.data();
  if (must_exist && profile["aws_access_key_id"].empty())
    return BadInput(file, ": [", Printable(name), "] has no aws_access_key_id. Add it.");
  return profile;
}

}  // namespace

std::string SharedCredentialsFile() {
  const std::string given = FirstSet({"AWS_SHARED_CREDENTIALS_FILE"});
  return given.empty() ? FirstSet({"HOME"}) + "/.aws/credentials" : given;
}

absl::StatusOr<S3Settings> S3Settings::Load(const std::string& file) {
  S3Settings settings = {FirstSet({"AWS_ACCESS_KEY_ID"}), FirstSet({"AWS_SECRET_ACCESS_KEY"}),
                         FirstSet({"AWS_SESSION_TOKEN"}),
                         FirstSet({"AWS_REGION", "AWS_DEFAULT_REGION"}),
                         FirstSet({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"})};
  std::string source = "the environment";
  if (!file.empty() || (settings.key_id.empty() && settings.secret.empty())) {
    source = file.empty() ? SharedCredentialsFile() : file;
    DDP_ASSIGN_OR_RETURN(Profile profile, ReadProfile(source, !file.empty()));
    settings.key_id = profile["aws_access_key_id"];
    settings.secret = profile["aws_secret_access_key"];
    settings.session_token = profile["aws_session_token"];
    if (settings.region.empty()) settings.region = profile["region"];
    if (settings.endpoint.empty()) settings.endpoint = profile["endpoint_url"];
  }
  if (settings.key_id.empty() != settings.secret.empty())
    return BadInput(source, " has only one of the access key's id and its secret. Give both.");
  for (const std::string* value : {&settings.key_id, &settings.secret, &settings.session_token}) {
    if (value->find_first_of("\"' \t\r\n") != std::string::npos)
      return BadInput(source,
                      " has a credential with quotes or spaces in it. Give the bare value, with no "
                      "comment after it.");
  }
  if (settings.region.empty()) settings.region = "us-east-1";
  settings.endpoint = std::string(absl::StripSuffix(settings.endpoint, "/"));
  if (!settings.endpoint.empty() &&
      ((!settings.endpoint.starts_with("http://") && !settings.endpoint.starts_with("https://")) ||
       settings.endpoint.find('@') != std::string::npos))
    return BadInput(
        "AWS_ENDPOINT_URL must begin with http:// or https://, and hold no credentials.");
  return settings;
}

}  // namespace ddp
