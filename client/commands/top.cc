// ddpctl top: the dashboard, in a terminal.

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <termios.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <iostream>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/time/time.h>

#include "client/commands/commands.h"
#include "client/ui/describe.h"
#include "client/ui/table.h"
#include "common/os/signals.h"

namespace ddp {
namespace {

constexpr int kChartWidth = 60;
constexpr int kMaxCharts = 4;
constexpr int kMaxRows = 8;

std::string Sparkline(const v1::ListMetricsResponse& metrics,
                      double (v1::MetricPoint::*read)() const) {
  constexpr const char* kLevels[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const int width = std::min(metrics.points_size(), kChartWidth);
  std::vector<double> values;
  for (int i = 1; i <= width; ++i) {
    const double value = (metrics.points(i * metrics.points_size() / width - 1).*read)();
    if (std::isfinite(value)) values.push_back(value);
  }
  if (values.empty()) return "";
  const double low = std::min(0.0, *std::min_element(values.begin(), values.end()));
  const double span = *std::max_element(values.begin(), values.end()) - low;
  std::string text;
  for (const double value : values)
    text += kLevels[span > 0 ? std::lround((value - low) / span * 7) : 0];
  return text;
}

std::string Hosts(const v1::ClusterStatus& status) {
  std::map<std::string, std::map<std::string, int>> hosts;
  std::map<std::string, std::string> devices;
  for (const v1::Worker& worker : status.workers()) {
    ++hosts[worker.host()][v1::Worker::State_Name(worker.state())];
    devices[worker.host()] = worker.device().description();
  }
  std::vector<Row> rows = {{"HOST", "WORKERS", "DEVICE"}};
  const auto format = [](std::string* out, const auto& entry) {
    absl::StrAppend(out, entry.second, " ", entry.first);
  };
  for (const auto& [host, states] : hosts)
    rows.push_back({host, absl::StrJoin(states, ", ", format), devices[host]});
  return hosts.empty() ? "" : "\n" + FormatTable(rows);
}

absl::StatusOr<std::string> JobPanel(const CoordinatorClient& client, const v1::Job& job) {
  DDP_ASSIGN_OR_RETURN(const v1::ListMetricsResponse metrics, client.Metrics(job.id()));
  std::string text = "\n" + Line("job ", job.id(), "  ", ProgressLine(job)) +
                     Line("  loss   ", Sparkline(metrics, &v1::MetricPoint::loss)) +
                     Line("  speed  ", Sparkline(metrics, &v1::MetricPoint::samples_per_second));
  for (int rank = 0; rank < std::min(job.members_size(), kMaxRows); ++rank)
    text += DescribeMember(job.members(rank));
  return text;
}

absl::StatusOr<std::string> Frame(const CoordinatorClient& client) {
  DDP_ASSIGN_OR_RETURN(const v1::ClusterStatus status, client.Status());
  DDP_ASSIGN_OR_RETURN(const v1::ListEventsResponse latest, client.LatestEvents(kMaxRows));
  std::string text = DescribeCluster(status);
  int charts = 0;
  for (const v1::Job& job : status.jobs()) {
    if (job.state() != v1::Job::running || !job.has_progress() || ++charts > kMaxCharts) continue;
    DDP_ASSIGN_OR_RETURN(const std::string panel, JobPanel(client, job));
    text += panel;
  }
  text += "\n";
  for (const v1::Event& event : latest.events()) {
    text += Line(absl::FormatTime("%H:%M:%S  ", absl::UnixEpoch() + absl::Seconds(event.time()),
                                  absl::LocalTimeZone()),
                 event.job_id().empty() ? "" : "job " + event.job_id() + ": ", event.text());
  }
  return text + Hosts(status);
}

// The terminal's other screen, with keys unbuffered and long lines cut off.
class Screen {
 public:
  Screen() {
    tcgetattr(STDIN_FILENO, &before_);
    termios keys = before_;
    keys.c_lflag &= ~(ICANON | ECHO);
    keys.c_cc[VSUSP] = _POSIX_VDISABLE;
    tcsetattr(STDIN_FILENO, TCSANOW, &keys);
    sigset_t stops;
    sigemptyset(&stops);
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) sigaddset(&stops, signal);
    signals_ = UniqueFd(signalfd(-1, &stops, SFD_CLOEXEC));
    std::cout << "\x1b[?1049h\x1b[?25l\x1b[?7l";
  }
  ~Screen() {
    std::cout << "\x1b[?7h\x1b[?25h\x1b[?1049l" << std::flush;
    tcsetattr(STDIN_FILENO, TCSANOW, &before_);
  }

  static void Show(const std::string& text) {
    winsize size = {};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    std::vector<std::string> lines = absl::StrSplit(text, '\n');
    lines.resize(std::max(size.ws_row > 0 ? size.ws_row - 1 : 23, 1));
    std::cout << "\x1b[H" << absl::StrJoin(lines, "\x1b[K\n") << "\x1b[K\nq quits\x1b[K"
              << std::flush;
  }

  // Waits a second at most. Returns whether to go on.
  bool Pause() const {
    pollfd watched[] = {{signals_.get(), POLLIN}, {STDIN_FILENO, POLLIN}};
    poll(watched, std::size(watched), 1000);
    char key = 0;
    return watched[0].revents == 0 &&
           (watched[1].revents == 0 || (read(STDIN_FILENO, &key, 1) == 1 && key != 'q'));
  }

 private:
  termios before_ = {};
  UniqueFd signals_;
};

}  // namespace

ExitStatus Top(const Context& context, const TopOptions& options) {
  if (context.json) return ShowStatus(context, {});
  const bool live = !options.once && isatty(STDIN_FILENO) != 0 && isatty(STDOUT_FILENO) != 0;
  if (live) BlockStopSignals();
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const std::string first, Frame(client));
  if (!live) return std::cout << first, 0;
  const Screen screen;
  for (Screen::Show(first); screen.Pause();) {
    const absl::StatusOr<std::string> frame = Frame(client);
    Screen::Show(frame.ok() ? *frame : Line(frame.status().message()));
  }
  return 0;
}

}  // namespace ddp
