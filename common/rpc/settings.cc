#include "common/rpc/settings.h"

#include <filesystem>
#include <set>

#include <CLI/CLI.hpp>
#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <yaml-cpp/yaml.h>

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "common/job/object_path.h"
#include "common/os/files.h"
#include "common/rpc/access.h"

namespace ddp {
namespace {

struct Setting {
  std::vector<std::string> values;
  std::string place;
};

using Options = std::map<std::string, CLI::Option*>;  // By name, without the dashes.
using Settings = std::map<std::string, Setting>;

bool IsList(const CLI::Option& option) { return option.get_items_expected_max() > 1; }

std::string Variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

// At each colon but that of s3://.
std::vector<std::string> SplitList(const std::string& text) {
  std::vector<std::string> items;
  for (const absl::string_view part : absl::StrSplit(text, ':', absl::SkipEmpty())) {
    if (!items.empty() && items.back() == "s3" && part.substr(0, 2) == "//") {
      absl::StrAppend(&items.back(), ":", part);
    } else {
      items.emplace_back(part);
    }
  }
  return items;
}

absl::Status ReadEntry(const std::string& file, const Options& options, const YAML::Node& key,
                       const YAML::Node& value, Settings& settings) {
  const std::string place = absl::StrCat(file, ":", key.Mark().line + 1);
  std::vector<std::string> names;
  for (const auto& [name, option] : options) names.push_back(name);
  const auto name = std::find_if(names.begin(), names.end(), [&](const std::string& known) {
    return FoldSpelling(known) == FoldSpelling(key.Scalar());
  });
  if (name == names.end())
    return BadInput(place, ": unknown key ", Quoted(key.Scalar()), ". ",
                    Suggestion(key.Scalar(), names));
  if (settings.contains(*name)) return BadInput(place, ": ", *name, " is given twice. Remove one.");
  const CLI::Option& option = *options.at(*name);
  Setting& setting = settings[*name] = {{}, place};
  const std::vector<YAML::Node> items = value.IsSequence() && IsList(option)
                                            ? std::vector<YAML::Node>(value.begin(), value.end())
                                            : std::vector{value};
  for (const YAML::Node& item : items) {
    if (!item.IsScalar() || item.Scalar().empty())
      return BadInput(place, ": ", *name, " needs ", IsList(option) ? "values" : "one value",
                      ". Give it, or remove the key.");
    std::string text = item.Scalar();
    if (option.get_type_name().starts_with("PATH")) {
      if (text.starts_with("~/")) text.replace(0, 1, Variable("HOME"));
      if (!IsObjectPath(text)) text = std::filesystem::path(file).parent_path() / text;
    }
    setting.values.push_back(text);
  }
  return absl::OkStatus();
}

absl::StatusOr<Settings> ReadSettings(const std::string& file, const Options& options) {
  Settings settings;
  if (file.empty()) return settings;
  DDP_ASSIGN_OR_RETURN(std::string text, ReadFile(file, 1 << 16));
  if (text.find('\n') == std::string::npos) std::replace(text.begin(), text.end(), '\r', '\n');
  try {
    for (const YAML::Node& document : YAML::LoadAll(text)) {
      if (!document.IsMap() && !document.IsNull())
        return BadInput(file, ": expected a line like `flag: value` for each flag.");
      for (const auto& entry : document)
        DDP_RETURN_IF_ERROR(ReadEntry(file, options, entry.first, entry.second, settings));
    }
  } catch (const YAML::Exception& error) {
    return BadInput(file, ":", error.mark.line + 1, ": ", error.msg,
                    ". Write a line like `flag: value` for each flag.");
  }
  return settings;
}

}  // namespace

absl::Status ApplySettings(CLI::App& app, const std::string& file, const CLI::App* subcommand) {
  static const std::set<std::string> kOnlyFlags = {"config", "flags-only", "help", "json",
                                                   "version"};
  Options options;
  for (CLI::Option* option : app.get_options()) {
    if (!kOnlyFlags.contains(option->get_single_name()))
      options[option->get_single_name()] = option;
  }
  DDP_ASSIGN_OR_RETURN(Settings settings, ReadSettings(file, options));
  for (const auto& [name, option] : options) {
    const CLI::Option* twin =
        subcommand != nullptr ? subcommand->get_option_no_throw("--" + name) : nullptr;
    if (option->count() > 0 || (twin != nullptr && twin->count() > 0)) continue;
    if (name == "token-file" && !Variable("DDP_TOKEN").empty()) continue;
    const std::string variable =
        "DDP_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}));
    if (const std::string value = Variable(variable); !value.empty()) {
      settings[name] = {{value}, variable};
      if (IsList(*option)) settings[name].values = SplitList(value);
    }
    if (settings[name].values.empty()) continue;
    try {
      option->add_result(settings[name].values)->run_callback();
    } catch (const CLI::Error& error) {
      return BadInput(settings[name].place, ": ", error.what(), ". See --help.");
    }
  }
  return absl::OkStatus();
}

void AddAccessFlags(CLI::App& app, CoordinatorAccess& access) {
  app.add_option("--coordinator", access.address,
                 "The coordinator (default: " + DefaultCoordinator() + ")")
      ->type_name("HOST:PORT");
  app.add_option("--ca", access.ca_file, "The certificate that signed the coordinator's")
      ->type_name("PATH");
  app.add_option("--token-file", access.token_file,
                 "Holds the token (default: DDP_TOKEN is the token)")
      ->type_name("PATH");
}

}  // namespace ddp
