#pragma once

#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace ddp {

// The commands or flags that the last of `words` could become, one a line. The shells' scripts
// offer files when there are none.
std::string Complete(const CLI::App& app, const std::vector<std::string>& words);

}  // namespace ddp
