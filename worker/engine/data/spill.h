#pragma once

#include <string>

#include "common/os/files.h"
#include "worker/engine/data/array.h"

namespace ddp::engine {

// Collects data that had to be unpacked or parsed. Past a few megabytes it moves to a nameless file
// in TMPDIR or /var/tmp, so that the process's own memory does not grow with it.
class Spill {
 public:
  void Append(absl::string_view bytes);
  template <typename T>
  void Append(std::span<T> values) {
    Append({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  }
  int64_t size() const { return written_ + std::ssize(pending_); }
  Pages Finish();

 private:
  void Flush();

  std::string pending_;
  UniqueFd file_;
  int64_t written_ = 0;
};

// Unpacks a gzip file or, with `raw`, a zip archive's deflated member.
Pages Inflate(const std::string& name, absl::string_view packed, bool raw);

// A file's content, unpacked if it is gzipped. The content decides that, not the name.
Pages MapContent(const std::string& path);

}  // namespace ddp::engine
