#include "worker/engine/data/formats.h"

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include "common/base/require.h"
#include "common/os/files.h"

namespace ddp::engine {
namespace {

constexpr size_t kSniffedBytes = 4096;

bool IsJson(absl::string_view content) {
  absl::string_view start = absl::StripPrefix(content.substr(0, kSniffedBytes), "\xef\xbb\xbf");
  bool opens = false;
  do {
    start = absl::StripLeadingAsciiWhitespace(start);
  } while (absl::ConsumePrefix(&start, "[") && (opens = true));
  if (absl::ConsumePrefix(&start, "{"))
    return absl::StartsWith(absl::StripLeadingAsciiWhitespace(start), "\"");
  return opens && !start.empty() && (absl::ascii_isdigit(start[0]) || start[0] == '-');
}

const char* ForeignKind(absl::string_view content) {
  if (absl::StartsWith(content, "PAR1")) return "a Parquet file";
  // A stream begins with four bytes of ones, a length, and the offset of a FlatBuffers table.
  if (absl::StartsWith(content, "ARROW1") ||
      (absl::StartsWith(content, "\xff\xff\xff\xff") && content.size() > 12 &&
       content.substr(8, 4) == absl::string_view("\x10\0\0\0", 4)))
    return "an Arrow file";
  if (absl::StartsWith(content, "\x89HDF")) return "an HDF5 file";
  if (content.size() > 262 && content.substr(257, 5) == "ustar") return "a tar archive";
  return IsText(content) && IsJson(content) ? "JSON text" : nullptr;
}

}  // namespace

void RefuseForeignFile(const std::string& path, absl::string_view content) {
  if (const char* kind = ForeignKind(content))
    Refuse(path, " is ", kind, ", which the engine does not read. ", kPrepareAdvice);
}

void RefuseForeignFolder(const std::string& path) {
  const std::vector<std::string> names = ListFolder(path);
  Require(std::ranges::none_of(names,
                               [](const std::string& name) {
                                 return name.ends_with(".arrow") || name.ends_with(".parquet") ||
                                        name == "dataset_dict.json";
                               }),
          path, " holds Arrow or Parquet files, which the engine does not read. ", kPrepareAdvice);
}

// Any real run of tokens soon has a byte that is a control character.
bool IsText(absl::string_view content) {
  return std::ranges::all_of(content.substr(0, kSniffedBytes),
                             [](char c) { return (c & 0xe0) != 0 || absl::ascii_isspace(c); });
}

}  // namespace ddp::engine
