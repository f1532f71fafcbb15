#pragma once

#include <vector>

#include "worker/engine/data/array.h"

// NumPy's files.
namespace ddp::engine {

bool IsNpy(absl::string_view content);
Array ReadNpy(const std::string& name, const Pages& memory);

bool IsNpz(absl::string_view content);

class Npz {
 public:
  Npz(std::string path, Pages content);

  const std::vector<std::string>& names() const { return names_; }
  bool Has(const std::string& name) const;
  // An array that was stored without compression stays in the file.
  Array Read(const std::string& name) const;

 private:
  struct Member {
    uint64_t offset = 0;
    uint64_t packed_size = 0;
    bool deflated = false;
    uint64_t checksum = 0;
  };

  std::string path_;
  Pages content_;
  std::vector<std::string> names_;
  std::vector<Member> members_;
};

}  // namespace ddp::engine
