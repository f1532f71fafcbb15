#pragma once

#include <utility>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

#define DDP_RETURN_IF_ERROR(expression)                             \
  do {                                                              \
    if (absl::Status ddp_status = (expression); !ddp_status.ok()) { \
      return ddp_status;                                            \
    }                                                               \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` is a declaration.
#define DDP_CONCAT_INNER(a, b) a##b
#define DDP_CONCAT(a, b) DDP_CONCAT_INNER(a, b)
#define DDP_ASSIGN_OR_RETURN_INNER(holder, target, expression) \
  auto holder = (expression);                                  \
  if (!holder.ok()) return holder.status();                    \
  target = *std::move(holder)
#define DDP_ASSIGN_OR_RETURN(target, expression) \
  DDP_ASSIGN_OR_RETURN_INNER(DDP_CONCAT(ddp_result_, __LINE__), target, expression)
// NOLINTEND(bugprone-macro-parentheses)

namespace ddp {

// An error that the user can fix. The parts are joined as by absl::StrCat.
template <typename... Parts>
absl::Status BadInput(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Puts "where: " before an error's message.
inline absl::Status Within(absl::string_view where, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(where, ": ", status.message())};
}

template <typename T>
absl::StatusOr<T> Within(absl::string_view where, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return Within(where, result.status());
}

}  // namespace ddp
