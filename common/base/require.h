#pragma once

#include <stdexcept>

#include "common/base/status.h"

// For code that checks a file at almost every line, where a status for each would bury the logic.
// Its entry points return a status all the same.
namespace ddp {

// What the user must change.
struct InputError : std::runtime_error {
  using runtime_error::runtime_error;
};

template <typename... Parts>
[[noreturn]] void Refuse(const Parts&... complaint) {
  throw InputError(absl::StrCat(complaint...));
}

template <typename... Parts>
void Require(bool holds, const Parts&... complaint) {
  if (!holds) Refuse(complaint...);
}

inline void Must(const absl::Status& status) {
  if (!status.ok()) Refuse(status.message());
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// Runs `work`, and puts "where: " before what it refuses with.
template <typename Work>
auto Inside(absl::string_view where, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    Refuse(where, ": ", error.what());
  }
}

// Runs `work`, and returns a Status or a StatusOr.
template <typename Work>
auto Catching(const Work& work) {
  using Result = decltype(work());
  using Outcome = std::conditional_t<std::is_void_v<Result>, absl::Status, absl::StatusOr<Result>>;
  try {
    if constexpr (std::is_void_v<Result>) {
      return work(), Outcome();
    } else {
      return Outcome(work());
    }
  } catch (const InputError& error) {
    return Outcome(BadInput(error.what()));
  }
}

}  // namespace ddp
