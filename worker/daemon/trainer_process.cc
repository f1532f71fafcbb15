#include "worker/daemon/trainer_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>

#include <absl/strings/match.h>

#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "common/os/pages.h"
#include "common/os/process_tree.h"

namespace ddp {
namespace {

constexpr auto kTick = std::chrono::milliseconds(100);
constexpr auto kTimeToStop = std::chrono::seconds(3);
constexpr auto kTimeToSave = std::chrono::seconds(120);
constexpr double kSecondsToDie = 5;  // A large process takes that long to give its memory back.
constexpr size_t kLongestLine = 4000;

}  // namespace

absl::StatusOr<std::unique_ptr<TrainerProcess>> TrainerProcess::Start(
    const std::vector<std::string>& command, const Subprocess::Environment& environment,
    int ruleset, Clock::duration patience, OnEvent on_event) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    return SystemError("cannot start a trainer");
  }
  UniqueFd ours(ends[0]);
  const UniqueFd theirs(ends[1]);
  DDP_ASSIGN_OR_RETURN(Pipe output, Pipe::Create());
  fcntl(output.read.get(), F_SETFL, O_NONBLOCK);
  DDP_ASSIGN_OR_RETURN(auto child, Subprocess::Start(command,
                                                     {{STDOUT_FILENO, output.write.get()},
                                                      {STDERR_FILENO, output.write.get()},
                                                      {kTrainerControlFd, theirs.get()}},
                                                     &environment, ruleset));
  return std::make_unique<TrainerProcess>(std::move(child), std::move(ours), std::move(output.read),
                                          patience, std::move(on_event));
}

TrainerProcess::TrainerProcess(std::unique_ptr<Subprocess> child, UniqueFd control, UniqueFd output,
                               Clock::duration patience, OnEvent on_event)
    : child_(std::move(child)),
      control_(std::move(control)),
      output_(std::move(output)),
      patience_(patience),
      on_event_(std::move(on_event)),
      monitor_([this] { Monitor(); }) {}

TrainerProcess::~TrainerProcess() { monitor_.join(); }

void TrainerProcess::Tell(const v1::TrainerCommand& command) {
  if (command.has_prepare()) is_launcher_ = !command.prepare().spec().command().empty();
  if (const v1::Stop& stop = command.stop(); command.has_stop()) {
    time_to_stop_ = !stop.kill() && (stop.save() || stop.hand_over() || is_launcher_) ? kTimeToSave
                                                                                      : kTimeToStop;
    if (stop.kill() && !is_launcher_) return Kill();
  }
  control_.Send(command);
}

void TrainerProcess::Kill() { child_->Signal(SIGKILL); }

void TrainerProcess::Monitor() {
  v1::TrainerEvent last;
  v1::TrainerExit& exit = *last.mutable_exit();
  const std::string complaint = Relay(exit);
  if (!complaint.empty()) child_->Signal(SIGKILL);
  const absl::Status ending = child_->Wait();
  KillDescendants();  // Those of a launcher that had no time to.
  while (RelayOutput()) {
  }
  if (exit.cause() == v1::TrainerExit::unknown) {
    exit.set_cause(v1::TrainerExit::crashed);
    const absl::string_view how = ending.ok() ? "ended without a result" : ending.message();
    exit.set_error(absl::StrCat("its trainer ", complaint.empty() ? how : complaint,
                                last_line_.empty() ? "" : "; its last output: ", last_line_));
  }
  const bool by_the_kernel =
      complaint.empty() &&
      absl::StrContains(exit.error(), absl::StrCat("killed by signal ", SIGKILL, " ")) &&
      OutOfMemoryKills() > earlier_kills_[0];
  if (exit.out_of_memory() || by_the_kernel) {
    exit.set_out_of_memory(true);
    exit.set_error(absl::StrCat("it ran out of host memory",
                                by_the_kernel ? ", and the kernel killed it" : "",
                                ". Give the worker more, or use a smaller model or micro-batch."));
  }
  on_event_(last);
}

// Time is counted in ticks of this loop, so that suspending the whole machine is no silence.
std::string TrainerProcess::Relay(v1::TrainerExit& exit) {
  Clock::duration silent_for{};
  Clock::duration stopping_for{};
  pollfd watched[] = {{control_.fd(), POLLIN}, {output_.get(), POLLIN}};
  earlier_kills_.fill(OutOfMemoryKills());
  Stopwatch since_count;
  for (auto before = Clock::now();;) {
    if (since_count.Seconds() > kSecondsToDie)
      earlier_kills_ = {earlier_kills_[1], OutOfMemoryKills()}, since_count = {};
    poll(watched, std::size(watched), kTick.count());
    const auto now = Clock::now();
    const auto elapsed = std::min<Clock::duration>(now - std::exchange(before, now), 2 * kTick);
    if (watched[1].revents != 0 && !RelayOutput()) watched[1].fd = -1;
    if (watched[0].revents != 0) {
      v1::TrainerEvent event;
      if (!control_.Receive(event)) return "";
      silent_for = {};
      if (event.has_exit()) {
        exit = event.exit();
      } else if (event.kind_case() != v1::TrainerEvent::KIND_NOT_SET) {
        if (event.has_refusal()) time_to_stop_ = stopping_for = {};
        on_event_(event);
      }
    }
    if (const Clock::duration limit = time_to_stop_;
        limit.count() > 0 && (stopping_for += elapsed) > limit)
      return "did not stop when told to";
    if ((silent_for += elapsed) > patience_) {
      return "was frozen for " + FormatSeconds(std::chrono::duration<double>(patience_).count());
    }
  }
}

bool TrainerProcess::RelayOutput() {
  char block[4096];
  const ssize_t count = read(output_.get(), block, sizeof block);
  const absl::string_view text = count > 0 ? absl::string_view(block, count) : "\n";
  for (const char next : text) {
    if (next != '\n') partial_line_ += next;
    if (partial_line_.empty() || (next != '\n' && partial_line_.size() < kLongestLine)) continue;
    last_line_ = Printable(std::exchange(partial_line_, ""));
    v1::TrainerEvent event;
    event.set_log(last_line_);
    on_event_(event);
  }
  return count > 0;
}

}  // namespace ddp
