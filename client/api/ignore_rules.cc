#include "client/api/ignore_rules.h"

#include <fnmatch.h>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

namespace ddp {
namespace {

using Parts = std::vector<std::string>;

bool Fits(const Parts& pattern, const Parts& path) {
  // Whether the pattern so far fits the path's first i parts.
  std::vector<bool> fits(path.size() + 1);
  fits[0] = true;
  for (const std::string& part : pattern) {
    const bool spans = part == "**";
    std::vector<bool> next(fits.size());
    for (size_t i = 0; i < fits.size(); ++i) {
      // At the end, ** stands for what is inside a folder, and not for the folder.
      if (spans && &part != &pattern.back() && fits[i]) next[i] = true;
      if (i > 0 && spans && (fits[i - 1] || next[i - 1])) next[i] = true;
      if (i > 0 && !spans)
        next[i] = fits[i - 1] && fnmatch(part.c_str(), path[i - 1].c_str(), 0) == 0;
    }
    fits = next;
  }
  return fits.back();
}

}  // namespace

void IgnoreRules::Add(const std::string& folder, const std::string& text) {
  for (absl::string_view line :
       absl::StrSplit(absl::StripPrefix(text, "\xef\xbb\xbf"), absl::ByAnyChar("\r\n"))) {
    if (!absl::EndsWith(line, "\\ ")) line = absl::StripTrailingAsciiWhitespace(line);
    if (line.empty() || line[0] == '#') continue;
    Rule rule = {folder};
    rule.negated = absl::ConsumePrefix(&line, "!");
    rule.only_folders = absl::ConsumeSuffix(&line, "/");
    rule.parts = absl::StrSplit(line, '/', absl::SkipEmpty());
    if (rule.parts.empty()) continue;
    if (!absl::StrContains(line, '/')) rule.parts.insert(rule.parts.begin(), "**");
    rules_.push_back(std::move(rule));
  }
}

bool IgnoreRules::Ignores(const std::string& path, bool is_folder, bool otherwise) const {
  for (auto rule = rules_.rbegin(); rule != rules_.rend(); ++rule) {
    if (rule->only_folders && !is_folder) continue;
    if (Fits(rule->parts, absl::StrSplit(path.substr(rule->folder.size()), '/', absl::SkipEmpty())))
      return !rule->negated;
  }
  return otherwise;
}

}  // namespace ddp
