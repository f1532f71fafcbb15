#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/strings/string_view.h>

namespace ddp {

bool IsUtf8(absl::string_view text);

// A file that should be ASCII, without its byte order mark and UTF-16's zeros, and with \n as the
// line ending.
std::string AsciiOf(absl::string_view bytes);

// `text` as valid UTF-8 that cannot steer a terminal: control characters, direction overrides
// and stray bytes become \xNN. Applying it twice changes nothing more.
std::string Printable(absl::string_view text);

// Printable text in double quotes, cut short if it is long.
std::string Quoted(absl::string_view text);

// `Did you mean "x"?` if one of `choices` is close to `word`, otherwise the list of them.
std::string Suggestion(absl::string_view word, const std::vector<std::string>& choices);

// The first of them, each Quoted, and how many more there are.
std::string Listed(const std::vector<std::string>& names);

// "60,000"
std::string WithCommas(int64_t number);

// "1 worker", "2 workers", "4 micro-batches"
std::string Count(int64_t number, absl::string_view noun);

// "47.0 MB"
std::string FormatBytes(int64_t bytes);

// Reads "20GB", "1.5 GiB", "10Gbit" or a number of bytes. Nothing unless it is above 0.
std::optional<int64_t> ParseBytes(absl::string_view text);

// "0.4s", "12s", "3m05s", "2h10m"
std::string FormatSeconds(double seconds);

}  // namespace ddp
