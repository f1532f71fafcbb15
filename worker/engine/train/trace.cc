#include "worker/engine/train/trace.h"

#include <set>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "common/base/stopwatch.h"

namespace ddp::engine {
namespace {

constexpr int kStepStream = -1;

}  // namespace

void Trace::Add(const Activity& activity) {
  constexpr size_t kMaxActivities = 5000;
  if (activities_.size() == kMaxActivities) activities_.pop_front();
  activities_.push_back(activity);
}

void Trace::AddStep(double seconds) {
  const double now = WallClock();
  Add({"step", kStepStream, std::max(now - seconds, std::exchange(step_end_, now)), now});
}

std::string Trace::Events(int rank) const {
  std::string text = absl::StrFormat(
      R"({"ph":"M","name":"process_name","pid":%d,"args":{"name":"rank %d"}})", rank + 1, rank);
  std::set<int> named;
  for (const auto& [name, stream, start, end] : activities_) {
    // Perfetto takes an id of 0 for the kernel's, and wants a thread's to be unique.
    const int thread = (rank + 1) * 10'000 + stream + 1;
    if (named.insert(stream).second) {
      absl::StrAppendFormat(
          &text, R"(,{"ph":"M","name":"thread_name","pid":%d,"tid":%d,"args":{"name":"%s"}})",
          rank + 1, thread, stream == kStepStream ? "steps" : absl::StrCat("stream ", stream));
    }
    const int64_t first = std::llround(start * 1e6);
    absl::StrAppendFormat(&text, R"(,{"ph":"X","name":"%s","pid":%d,"tid":%d,"ts":%d,"dur":%d})",
                          name, rank + 1, thread, first, std::llround(end * 1e6) - first);
  }
  return text;
}

std::string Trace::File(const std::vector<std::string>& events_by_rank) {
  return absl::StrCat("{\"traceEvents\":[\n", absl::StrJoin(events_by_rank, ",\n"), "\n]}\n");
}

}  // namespace ddp::engine
