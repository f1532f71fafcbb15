#pragma once

#include <string>

#include "common/pages.h"
#include "common/shape.h"

namespace ddp {

// An array from an IDX file, the format of MNIST.
struct IdxArray {
  Shape shape;
  // Unsigned bytes stay bytes. Every other element type becomes float.
  bool is_bytes = true;
  Pages elements;

  float At(int64_t index) const {
    return is_bytes ? static_cast<float>(elements.as<uint8_t>()[index])
                    : elements.as<float>()[index];
  }
};

// Reads a plain or gzipped file; the content decides which, not the name.
absl::StatusOr<IdxArray> ReadIdx(const std::string& path);

}  // namespace ddp
