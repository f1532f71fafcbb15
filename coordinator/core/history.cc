#include "coordinator/core/history.h"

#include <cmath>

#include "common/base/text.h"

namespace ddp::coordinator {
namespace {

constexpr size_t kMaxPoints = 600;
constexpr size_t kMaxCharted = 24;
constexpr size_t kLongestName = 100;
constexpr size_t kMaxLogLines = 20'000;
constexpr int64_t kMaxLogBytes = 8 << 20;

int64_t BytesOf(const v1::LogLine& line) {
  constexpr int64_t kOverhead = 120;
  return std::ssize(line.text()) + kOverhead;
}

// Joins the two neighbours that span the least time, so that all of the job is equally sharp.
void Thin(std::deque<v1::MetricPoint>& points) {
  const auto span = [&](size_t i) { return points[i + 1].time() - points[i - 1].time(); };
  size_t best = 1;
  for (size_t i = 2; i + 1 < points.size(); ++i) best = span(i) < span(best) ? i : best;
  const v1::MetricPoint& before = points[best - 1];
  const v1::MetricPoint& first = points[best];
  v1::MetricPoint& second = points[best + 1];
  const double of_steps = static_cast<double>(first.step() - before.step()) /
                          static_cast<double>(second.step() - before.step());
  const double of_time = span(best) > 0 ? (first.time() - before.time()) / span(best) : 0;
  second.set_loss(std::lerp(second.loss(), first.loss(), of_steps));
  second.set_samples_per_second(
      std::lerp(second.samples_per_second(), first.samples_per_second(), of_time));
  second.mutable_metrics()->insert(first.metrics().begin(), first.metrics().end());
  points.erase(points.begin() + static_cast<int64_t>(best));
}

}  // namespace

JobHistory JobHistory::TakeFrom(v1::StoredJob& row) {
  JobHistory history = {{{row.log().begin(), row.log().end()}, row.dropped_lines()},
                        {{row.events().begin(), row.events().end()}},
                        {{row.history().begin(), row.history().end()}}};
  history.validations.mutable_evaluations()->Swap(row.mutable_validations());
  for (const v1::LogLine& line : row.log()) history.log_bytes += BytesOf(line);
  // Clearing would keep the memory.
  row.mutable_log()->DeleteSubrange(0, row.log_size());
  row.mutable_events()->DeleteSubrange(0, row.events_size());
  row.mutable_history()->DeleteSubrange(0, row.history_size());
  return history;
}

void JobHistory::WriteTo(v1::StoredJob& row, int64_t max_lines, int64_t max_bytes) const {
  int64_t lines = 0;
  while (lines < std::min(std::ssize(log.items), max_lines) &&
         (max_bytes -= BytesOf(log.items.rbegin()[lines])) >= 0)
    ++lines;
  *row.mutable_validations() = validations.evaluations();
  row.mutable_log()->Add(log.items.end() - lines, log.items.end());
  row.set_dropped_lines(log.numbers().end - lines);
  row.mutable_events()->Add(events.items.begin(), events.items.end());
  row.mutable_history()->Add(points.items.begin(), points.items.end());
}

void JobHistory::AddLine(v1::LogLine line) {
  log_bytes += BytesOf(line);
  log.items.push_back(std::move(line));
  TrimLog(kMaxLogBytes);
}

void JobHistory::TrimLog(int64_t max_bytes) {
  for (; log.items.size() > 1 && (log_bytes > max_bytes || log.items.size() > kMaxLogLines);
       ++log.dropped) {
    log_bytes -= BytesOf(log.items.front());
    log.items.pop_front();
  }
}

void JobHistory::AddPoint(const v1::Job& job, double now) {
  std::deque<v1::MetricPoint>& all = points.items;
  v1::MetricPoint point;
  point.set_time(now);
  point.set_step(job.progress().step());
  point.set_loss(job.progress().loss());
  point.set_samples_per_second(job.progress().samples_per_second());
  point.set_workers(job.members_size());
  for (const auto& [name, value] : job.progress().metrics()) {
    if (name.size() > kLongestName || (charted.size() == kMaxCharted && !charted.contains(name)))
      continue;
    const auto [last, is_new] = charted.emplace(name, value);
    if (std::exchange(last->second, value) != value || is_new)
      (*point.mutable_metrics())[name] = value;
  }
  if (!all.empty() && all.back().step() == point.step())
    point.mutable_metrics()->insert(all.back().metrics().begin(), all.back().metrics().end());
  while (!all.empty() && all.back().step() >= point.step()) all.pop_back();  // It went back.
  if (const v1::TrainingPlan& plan = job.plan();
      !all.empty() && now > all.back().time() && plan.steps_per_epoch() > 0) {
    const int64_t length = plan.steps_per_epoch();
    const int64_t short_steps = point.step() / length - all.back().step() / length;
    const double samples = static_cast<double>(point.step() - all.back().step()) *
                               static_cast<double>(plan.global_batch()) -
                           static_cast<double>(short_steps) *
                               static_cast<double>(plan.global_batch() - plan.last_batch());
    point.set_samples_per_second(samples / (now - all.back().time()));
  }
  all.push_back(point);
  if (all.size() > kMaxPoints) Thin(all);
}

void JobHistory::ReadLog(int64_t& next_line, v1::JobUpdate& update) const {
  if (next_line < log.dropped) {
    v1::LogLine& notice = *update.add_log();
    notice.set_time(log.items.front().time());
    notice.set_text(absl::StrCat("warning: ", Count(log.dropped - next_line, "line"),
                                 " of the log are no longer kept"));
  }
  for (next_line = std::max(next_line, log.dropped); next_line < log.numbers().end; ++next_line)
    *update.add_log() = log.items[next_line - log.dropped];
}

}  // namespace ddp::coordinator
