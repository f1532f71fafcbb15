#pragma once

#include <string>

#include <absl/strings/string_view.h>

// Tells what a file is that the engine does not read, so that the refusal can say what to do.
namespace ddp::engine {

inline constexpr char kPrepareAdvice[] =
    "Load it as a PyTorch or Hugging Face data set, and write it with ddpctl.prepare(dataset, "
    "path).";

// Throws InputError for Parquet, Arrow, HDF5, JSON and the like.
void RefuseForeignFile(const std::string& path, absl::string_view content);
// Throws InputError for a folder of Hugging Face's datasets library.
void RefuseForeignFolder(const std::string& path);

bool IsText(absl::string_view content);

}  // namespace ddp::engine
