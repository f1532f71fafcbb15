#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/os/pages.h"

namespace ddp::engine {

// Objects that were staged into the host's cache never change. So what one trainer has worked out
// from all of their bytes is kept beside them, and the next need not read them again.
class Memo {
 public:
  // It keeps nothing unless each of the paths is staged.
  static Memo For(const std::vector<std::string>& paths);

  // For a question that depends on `more` too.
  Memo With(absl::string_view more) const;

  // What `make` returns, now or earlier. What it throws is not kept.
  std::vector<Pages> Recall(const std::function<std::vector<Pages>()>& make) const;
  std::string RecallText(const std::function<std::string()>& make) const;

  bool keeps() const { return !folder_.empty(); }

 private:
  std::string folder_;
  std::string key_;
};

Pages PagesOf(absl::string_view bytes);

}  // namespace ddp::engine
