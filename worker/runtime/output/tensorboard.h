#pragma once

#include <string>

#include <absl/strings/string_view.h>

// The records of an event file, which TensorBoard plots.

namespace ddp::runtime {

std::string BoardHeader();

// Each line is a JSON object with a step. Its other numbers become scalars called "group/name".
std::string BoardRecords(absl::string_view group, absl::string_view json_lines);

}  // namespace ddp::runtime
