#pragma once

#include <string>
#include <vector>

#include <absl/strings/str_cat.h>

#include "common/base/text.h"

// Text that is safe to print, and ends with a newline.

namespace ddp {

using Row = std::vector<std::string>;

template <typename... Parts>
std::string Line(const Parts&... parts) {
  return Printable(absl::StrCat(parts...)) + "\n";
}

// The first row is the heading.
std::string FormatTable(std::vector<Row> rows);

}  // namespace ddp
