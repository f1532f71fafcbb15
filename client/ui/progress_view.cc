#include "client/ui/progress_view.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "client/ui/describe.h"
#include "common/base/text.h"
#include "common/job/shipped_folder.h"
#include "common/os/files.h"

namespace ddp {
namespace {

constexpr auto kLineInterval = std::chrono::seconds(2);

bool IsCapableTerminal(int fd) {
  const char* kind = std::getenv("TERM");
  return isatty(fd) != 0 && (kind == nullptr || std::string(kind) != "dumb");
}

// The progress line stands for the rest of a trainer's log.
bool IsAlwaysShown(const std::string& text) {
  return text.starts_with("warning: ") || text.starts_with("validation after step ") ||
         text.ends_with(kBuildingEnvironment);
}

int Columns(int fd) {
  winsize size = {};
  return ioctl(fd, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressView::ProgressView(int fd) : output_fd_(fd), fd_(fd), terminal_(IsCapableTerminal(fd)) {}

void ProgressView::Show(const v1::Job& job,
                        const google::protobuf::RepeatedPtrField<v1::LogLine>& log) {
  const bool is_command = !job.spec().command().empty();
  if (is_command) fd_ = STDERR_FILENO, terminal_ = IsCapableTerminal(fd_);
  for (const v1::LogLine& line : log) {
    if (!plan_shown_ && line.text().starts_with("warning: ")) logged_.insert(line.text());
    if (is_command && line.has_rank()) {
      Write("");
      WriteAll(line.standard_error() ? STDERR_FILENO : output_fd_, "the log",
               absl::StrCat("[rank ", line.rank(), "] ", Printable(line.text()), "\n"))
          .IgnoreError();
      continue;
    }
    const bool is_news =
        (plan_shown_ || started_) && !line.has_rank() && line.time() != job.end_time();
    if (is_news || IsAlwaysShown(line.text())) Write(Printable(line.text()) + "\n");
    started_ |= is_command && line.text().starts_with("generation ");
  }
  if (std::exchange(waiting_for_, job.waiting_for()) != job.waiting_for() &&
      !waiting_for_.empty()) {
    Write(Printable(absl::StrCat("job ", job.id(), " is waiting for ", waiting_for_)) + "\n");
  }
  if (job.has_plan() && !std::exchange(plan_shown_, true)) {
    v1::Job shown = job;
    // A script's own warnings are in its log too.
    auto& warnings = *shown.mutable_plan()->mutable_warnings();
    warnings.erase(std::remove_if(warnings.begin(), warnings.end(),
                                  [&](const std::string& text) {
                                    return logged_.contains("warning: " + text);
                                  }),
                   warnings.end());
    Write(DescribePlan(shown));
  }
  if (const v1::Staging& staging = job.staging(); job.has_staging() && !job.has_progress())
    return ShowProgress(StagingLine(staging), staging.bytes(), staging.total_bytes());
  if (job.progress().step() == step_shown_) return;
  if (std::exchange(step_shown_, job.progress().step()) == 0) next_line_time_ = {};
  ShowProgress(ProgressLine(job), job.progress().step(), job.plan().total_steps());
}

void ProgressView::ShowProgress(const std::string& line, int64_t count, int64_t total) {
  const auto now = std::chrono::steady_clock::now();
  if (terminal_) {
    DrawBar(line, count, total);
  } else if (now >= next_line_time_) {
    Write(line + "\n");
    next_line_time_ = now + kLineInterval;
  }
}

// A line that wraps cannot be redrawn, so the bar takes only what room the figures leave.
void ProgressView::DrawBar(const std::string& line, int64_t count, int64_t total) {
  const int room = Columns(fd_) - 1;
  const std::string figures = Printable(line.substr(0, room));
  const int width = std::min(room - static_cast<int>(figures.size()) - 3, total > 0 ? 30 : 0);
  const double done = static_cast<double>(count) / static_cast<double>(std::max<int64_t>(total, 1));
  std::string bar;
  for (int cell = 0; cell < width; ++cell) bar += cell < done * width ? '#' : '-';
  Write(bar.empty() ? figures : absl::StrCat("[", bar, "] ", figures));
  bar_drawn_ = true;
}

void ProgressView::Write(const std::string& text) {
  // A closed pipe is no reason to stop the job.
  WriteAll(fd_, "progress", (std::exchange(bar_drawn_, false) ? "\r\x1b[K" : "") + text)
      .IgnoreError();
}

}  // namespace ddp
