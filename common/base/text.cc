#include "common/base/text.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

namespace ddp {
namespace {

// The length of the well-formed character that `text` starts with, or 0.
size_t Decode(absl::string_view text, uint32_t& code) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if ((code = lead) < 0x80) return 1;
  const size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) return 0;
  code = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  constexpr uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code < kSmallest[length] || code > 0x10ffff || surrogate ? 0 : length;
}

// The same, and 0 for a character that could steer a terminal.
size_t PrintableLength(absl::string_view text) {
  uint32_t code = 0;
  const size_t length = Decode(text, code);
  const bool controls = code < 0x20 || (code >= 0x7f && code < 0xa0);
  const bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return controls || reorders ? 0 : length;
}

size_t EditDistance(absl::string_view a, absl::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 0; i < a.size(); ++i) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replaced = diagonal + (absl::ascii_tolower(a[i]) == b[j] ? 0 : 1);
      diagonal = row[j + 1];
      row[j + 1] = std::min({replaced, row[j] + 1, diagonal + 1});
    }
  }
  return row.back();
}

}  // namespace

bool IsUtf8(absl::string_view text) {
  for (uint32_t code = 0; !text.empty();) {
    const size_t length = Decode(text, code);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string AsciiOf(absl::string_view bytes) {
  const bool wide =
      absl::ConsumePrefix(&bytes, "\xff\xfe") || absl::ConsumePrefix(&bytes, "\xfe\xff");
  absl::ConsumePrefix(&bytes, "\xef\xbb\xbf");
  std::string text(bytes);
  if (wide) std::erase(text, '\0');
  return absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
}

std::string Printable(absl::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = PrintableLength(text);
    if (length == 0) {
      absl::StrAppendFormat(&result, "\\x%02x", static_cast<unsigned char>(text[0]));
    } else {
      result.append(text.data(), length);
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string Quoted(absl::string_view text) {
  constexpr size_t kLongest = 120;
  return absl::StrCat("\"", Printable(text.substr(0, kLongest)),
                      text.size() > kLongest ? "...\"" : "\"");
}

std::string Suggestion(absl::string_view word, const std::vector<std::string>& choices) {
  const std::string* best = nullptr;
  size_t best_distance = std::max<size_t>(word.size() / 3, word.size() > 3 ? 2 : 1) + 1;
  for (const std::string& choice : choices) {
    const size_t distance = EditDistance(word, choice);
    if (distance < best_distance) {
      best = &choice;
      best_distance = distance;
    }
  }
  if (best != nullptr) return absl::StrCat("Did you mean \"", *best, "\"?");
  constexpr size_t kMaxListed = 40;
  const auto end = choices.size() > kMaxListed ? choices.begin() + kMaxListed : choices.end();
  return absl::StrCat("Use ", choices.size() > 1 ? "one of: " : "",
                      absl::StrJoin(choices.begin(), end, ", "),
                      end == choices.end() ? "." : ", ...");
}

std::string Listed(const std::vector<std::string>& names) {
  constexpr int64_t kMaxListed = 30;
  std::string text;
  for (int64_t i = 0; i < std::min(kMaxListed, std::ssize(names)); ++i)
    absl::StrAppend(&text, i > 0 ? ", " : "", Quoted(names[i]));
  const int64_t more = std::ssize(names) - kMaxListed;
  return more > 0 ? absl::StrCat(text, " and ", WithCommas(more), " more") : text;
}

std::string WithCommas(int64_t number) {
  std::string digits = absl::StrCat(number);
  const int sign = number < 0 ? 1 : 0;
  for (int at = static_cast<int>(digits.size()) - 3; at > sign; at -= 3) digits.insert(at, 1, ',');
  return digits;
}

std::string Count(int64_t number, absl::string_view noun) {
  const bool hisses = absl::EndsWith(noun, "ch") || absl::EndsWith(noun, "s");
  return absl::StrCat(WithCommas(number), " ", noun, number == 1 ? "" : hisses ? "es" : "s");
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1000) return Count(bytes, "byte");
  double amount = static_cast<double>(bytes) / 1000;
  const char* prefix = "kMGTPE";
  for (; amount >= 1000; amount /= 1000) ++prefix;
  return absl::StrFormat("%.1f %cB", amount, *prefix);
}

std::optional<int64_t> ParseBytes(absl::string_view text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  absl::string_view rest = lower;
  double unit = absl::ConsumeSuffix(&rest, "bit") ? 1.0 / 8 : 1;
  if (unit == 1) absl::ConsumeSuffix(&rest, "b");
  const double base = absl::ConsumeSuffix(&rest, "i") ? 1024 : 1000;
  if (const size_t power = rest.empty() ? 0 : absl::string_view("kmgt").find(rest.back()) + 1) {
    for (size_t i = 0; i < power; ++i) unit *= base;
    rest.remove_suffix(1);
  }
  double number = 0;
  if (!absl::SimpleAtod(rest, &number) || !(number * unit >= 1 && number * unit < 1e18))
    return std::nullopt;
  return std::llround(number * unit);
}

std::string FormatSeconds(double seconds) {
  if (seconds < 9.95) return absl::StrFormat("%.1fs", seconds);
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return absl::StrCat(whole, "s");
  if (whole < 3600) return absl::StrFormat("%dm%02ds", whole / 60, whole % 60);
  return absl::StrFormat("%dh%02dm", whole / 3600, whole / 60 % 60);
}

}  // namespace ddp
