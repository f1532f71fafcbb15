#pragma once

#include "worker/engine/data/source.h"

namespace ddp::engine {

bool IsCsv(const std::string& path, absl::string_view content);

// A header, then a sample a row. Takes commas, semicolons or tabs, and UTF-8 or UTF-16.
// `first` is the first file's content.
Source ReadCsv(const std::vector<std::string>& paths, Pages first, const Request& request,
               bool with_labels);

}  // namespace ddp::engine
