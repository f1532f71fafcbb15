#include "client/commands/context.h"

#include <iostream>

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "common/base/text.h"
#include "common/job/job_file.h"
#include "common/job/json.h"

namespace ddp {

absl::StatusOr<CoordinatorClient> Context::Connect() const {
  DDP_ASSIGN_OR_RETURN(const Route route, Route::To(coordinator));
  return CoordinatorClient(route);
}

void Context::Print(const google::protobuf::Message& message, const std::string& words) const {
  std::cout << (json ? ToJson(message, JsonStyle::kIndented) + "\n" : words) << std::flush;
}

absl::StatusOr<v1::JobSpec> JobFile::Load() const { return LoadJobFile(path, overrides); }

absl::StatusOr<std::pair<int, int>> ParseWorkerRange(const std::string& text) {
  const std::vector<std::string> ends = absl::StrSplit(text, '-');
  int least = 0;
  int most = 0;
  if (ends.size() > 2 || !absl::SimpleAtoi(ends.front(), &least) ||
      !absl::SimpleAtoi(ends.back(), &most)) {
    return BadInput(Quoted(text), " is not a number of workers. Write it like 4 or 2-8.");
  }
  return std::pair(least, most);
}

}  // namespace ddp
