#pragma once

#include <string>
#include <vector>

namespace ddp {

// Patterns in the form of .gitignore. The last one that fits decides.
class IgnoreRules {
 public:
  // `folder` is the absolute path from which the patterns count.
  void Add(const std::string& folder, const std::string& text);

  // `path` is absolute, and lies below every folder added. `otherwise` holds if no pattern fits.
  bool Ignores(const std::string& path, bool is_folder, bool otherwise) const;

 private:
  struct Rule {
    std::string folder;
    std::vector<std::string> parts;
    bool negated = false;
    bool only_folders = false;
  };

  std::vector<Rule> rules_;
};

}  // namespace ddp
