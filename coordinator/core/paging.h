#pragma once

#include <algorithm>

#include <absl/strings/numbers.h>

#include "common/base/range.h"
#include "common/base/status.h"

namespace ddp::coordinator {

inline absl::StatusOr<int> PageSize(int asked) {
  if (asked < 0) return BadInput("page_size is negative. Ask for 1 to 1,000.");
  return asked == 0 ? 100 : std::min(asked, 1000);
}

// Offers one page of `numbers` to `take`, which says whether it took the item. Since a token is an
// item's number, pages stay in place while the list grows. Returns the next token.
template <typename Request, typename Take>
absl::StatusOr<std::string> FillPage(const Request& request, Range numbers, const Take& take) {
  DDP_ASSIGN_OR_RETURN(int room, PageSize(request.page_size()));
  const bool backward = request.newest_first();
  int64_t at = backward ? numbers.end - 1 : numbers.first;
  if (!request.page_token().empty() && !absl::SimpleAtoi(request.page_token(), &at))
    return BadInput("page_token is not one of ours. Pass the last page's next_page_token.");
  at = backward ? std::min(at, numbers.end - 1) : std::max(at, numbers.first);
  for (; numbers.contains(at) && room > 0; at += backward ? -1 : 1) room -= take(at) ? 1 : 0;
  return numbers.contains(at) ? absl::StrCat(at) : "";
}

}  // namespace ddp::coordinator
