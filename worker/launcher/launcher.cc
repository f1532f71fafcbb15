#include "worker/launcher/launcher.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <csignal>
#include <future>

#include <absl/strings/match.h>

#include "common/base/digest.h"
#include "common/base/text.h"
#include "common/job/job_check.h"
#include "common/job/shipped_folder.h"
#include "common/os/unix_socket.h"

namespace ddp {
namespace {

using Ending = v1::TrainerExit;

constexpr int kTickMilliseconds = 100;
constexpr int kWatchMilliseconds = 10;  // For a script whose peers wait for it.

constexpr size_t kMaxWrittenFiles = 900;  // The daemon opens all at once.

constexpr char kReady[] = "command";

bool IsReadable(int fd, int milliseconds = 0) {
  pollfd watched = {fd, POLLIN};
  return poll(&watched, 1, milliseconds) > 0;
}

// An empty folder may have no file.
absl::StatusOr<v1::ShippedFolder> ReadShippedFolder(const std::string& path) {
  v1::ShippedFolder shipped;
  if (path.empty()) return shipped;
  DDP_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kLargestRequest));
  if (!shipped.ParseFromString(bytes)) return BadInput("the shipped folder is damaged");
  return shipped;
}

}  // namespace

void Launcher::Run() {
  absl::Status status = Prepare();
  while (status.ok() && !exit_) {
    AwaitNews();
    status = Advance();
  }
  command_.reset();
  store_ = nullptr;
  python_hook_.reset();
  if (!exit_) Exit(Ending::job_error, std::string(status.message()));
  ListWrittenFiles();
  if (folder_ && folder_->Leave())
    Log("the files that the command wrote are in " + Printable(folder_->path().string()), true);
  v1::TrainerEvent last;
  *last.mutable_exit() = *exit_;
  daemon_.Send(last);
}

absl::Status Launcher::Prepare() {
  fcntl(daemon_.fd(), F_SETFD, FD_CLOEXEC);
  sigset_t awaited;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGCHLD);
  sigaddset(&awaited, SIGTERM);
  sigprocmask(SIG_BLOCK, &awaited, nullptr);
  signals_ = UniqueFd(signalfd(-1, &awaited, SFD_CLOEXEC | SFD_NONBLOCK));
  link_name_ = absl::StrCat("ddp-script-", absl::Hex(RandomBits()));
  listener_ = ListenOnName(link_name_);
  if (!signals_.valid() || !listener_.valid()) return SystemError("cannot start a command");

  // The daemon may first have to fetch the job's files.
  v1::TrainerCommand first;
  do {
    while (!IsReadable(daemon_.fd(), kTickMilliseconds)) daemon_.Send(heartbeat_);
    if (!daemon_.Receive(first)) return BadInput("no daemon sent a job");
  } while (first.has_where());
  if ((stopping_ = !first.has_prepare())) return absl::OkStatus();
  job_ = first.prepare();
  if (job_.spec().ship()) {
    DDP_ASSIGN_OR_RETURN(const v1::ShippedFolder shipped, ReadShippedFolder(job_.folder_file()));
    DDP_ASSIGN_OR_RETURN(folder_, WorkFolder::Unpack(job_.run_id(), shipped));
  }
  const std::string workdir = folder_ ? folder_->path().string() : job_.spec().workdir();
  if (chdir(workdir.c_str()) != 0) return SystemError("workdir: cannot enter " + workdir);
  if (absl::StatusOr<PythonHook> hook = PythonHook::Write(); hook.ok()) {
    python_hook_ = *std::move(hook);
  } else if (job_.spec().has_world_size()) {  // Any other job only loses its stacks.
    return hook.status();
  }
  if (!job_.spec().requirements_lock().empty())
    DDP_RETURN_IF_ERROR(Within("requirements", ObtainEnvironment()));
  if (stopping_) return absl::OkStatus();
  if (job_.attached()) return Start();
  v1::TrainerEvent ready;
  ready.set_ready(kReady);
  daemon_.Send(ready);
  return absl::OkStatus();
}

// uv has time limits of its own, so the build counts as progress.
absl::Status Launcher::ObtainEnvironment() {
  std::stop_source stop;
  auto obtained = std::async(std::launch::async, [&] {
    const auto on_build = [this] { Log(kBuildingEnvironment, true); };
    return PythonEnvironment::Obtain(job_.spec().requirements_lock(),
                                     EnvironmentFor(job_, device_, {}, 0), on_build,
                                     stop.get_token());
  });
  v1::TrainerEvent moved;
  moved.set_moved(true);
  while (obtained.wait_for(std::chrono::milliseconds(kTickMilliseconds)) !=
         std::future_status::ready) {
    daemon_.Send(moved);
    if (v1::TrainerCommand command;
        IsReadable(daemon_.fd()) && (!daemon_.Receive(command) || command.has_stop())) {
      stopping_ = true;
      stop.request_stop();
    }
  }
  if (stopping_) return absl::OkStatus();
  DDP_ASSIGN_OR_RETURN(python_environment_, obtained.get());
  return absl::OkStatus();
}

absl::Status Launcher::Start() {
  started_in_generation_ = true;
  attached_ = false;
  farewell_.reset();
  // To the script, this means that it starts late.
  job_.set_attached(assignment_.world_size() == 0);
  Subprocess::Environment environment = EnvironmentFor(job_, device_, assignment_, port_);
  if (python_environment_) python_environment_->Activate(environment);
  environment["DDP_LINK"] = link_name_;
  environment["DDP_LAUNCHER"] = absl::StrCat(getpid());
  if (python_hook_) {
    std::string& path = environment["PYTHONPATH"];
    path = python_hook_->path() + (path.empty() ? "" : ":") + path;
  }
  const v1::JobSpec& spec = job_.spec();
  const std::vector<std::string> words(spec.command().begin(), spec.command().end());
  RunningCommand& command = command_.emplace();
  if (!HasFixedRanks(spec)) {
    return command.Add(words, environment, [this](const std::string& line, bool standard_error) {
      has_output_ = true;
      // Every rank of an attached script prints the same.
      const bool is_first = assignment_.world_size() > 0 && assignment_.rank() == 0;
      const bool is_exact = attached_ || job_.attached() || job_.spec().exact();
      if (standard_error || is_first || !is_exact) Log(line, standard_error);
    });
  }
  const Range ranks = RanksOf(spec, assignment_, {assignment_.rank(), assignment_.rank() + 1});
  first_rank_ = ranks.first;
  environment.erase("DDP_LINK");
  for (int64_t rank = ranks.first; rank < ranks.end; ++rank) {
    SetFixedRank(spec, assignment_, rank, environment);
    DDP_RETURN_IF_ERROR(
        command.Add(words, environment, [this, rank](const std::string& line, bool standard_error) {
          has_output_ = true;
          Log(line, standard_error, rank);
        }));
  }
  return absl::OkStatus();
}

// A generation has a store of its own, so that nobody finds an earlier one's addresses.
absl::Status Launcher::OpenStore() {
  const auto given = [&](const char* name) {
    return job_.spec().env().contains(name) ? job_.spec().env().at(name) : "";
  };
  if (!absl::SimpleAtoi(given("DDP_MASTER_PORT"), &port_)) port_ = 0;
  if (attached_ || job_.spec().exact() || given("TORCHELASTIC_USE_AGENT_STORE") == "False") {
    DDP_ASSIGN_OR_RETURN(port_, port_ != 0 ? port_ : FreePort());
    return absl::OkStatus();
  }
  store_ = nullptr;
  DDP_ASSIGN_OR_RETURN(store_,
                       StoreServer::Start(assignment_.address(), port_,
                                          [this](const std::string& text) { Log(text, true); }));
  port_ = store_->port();
  return absl::OkStatus();
}

void Launcher::AwaitNews() {
  std::vector<pollfd> watched = {{daemon_.fd(), POLLIN},
                                 {listener_.get(), POLLIN},
                                 {script_ ? script_->fd() : -1, POLLIN},
                                 {signals_.get(), POLLIN}};
  for (const int fd : command_ ? command_->output_fds() : std::vector<int>())
    watched.push_back({fd, POLLIN});
  const int patience =
      script_ && assignment_.world_size() > 1 ? kWatchMilliseconds : kTickMilliseconds;
  poll(watched.data(), watched.size(), stopping_ && !command_ ? 0 : patience);
  TakeSignals();
  if (command_) command_->RelayOutput();
  if (watched[1].revents != 0) Attach();
  if (watched[2].revents != 0) OnScriptEvent();
  if (watched[0].revents == 0) return;
  v1::TrainerCommand command;
  daemon_.Receive(command) ? OnCommand(command) : Exit(Ending::stopped);
}

void Launcher::TakeSignals() {
  for (signalfd_siginfo taken; read(signals_.get(), &taken, sizeof taken) > 0;) {
    if (taken.ssi_signo != SIGTERM) continue;
    v1::TrainerEvent event;
    event.set_terminated(terminated_ = true);
    daemon_.Send(event);
  }
}

// Whoever signals every process may come to the command before this one.
bool Launcher::WasEndedFromOutside(const absl::Status& ending) {
  constexpr double kSecondsToSignalAll = 0.5;
  const bool by_sigterm =
      absl::StrContains(ending.message(), absl::StrCat("signal ", SIGTERM, " ")) ||
      absl::EndsWith(ending.message(), absl::StrCat("status ", 128 + SIGTERM));
  TakeSignals();
  for (const Stopwatch watch; by_sigterm && !terminated_ && watch.Seconds() < kSecondsToSignalAll;
       TakeSignals()) {
    IsReadable(signals_.get(), kTickMilliseconds);
    daemon_.Send(v1::TrainerEvent());
  }
  return terminated_;
}

void Launcher::ReportWhereabouts() {
  constexpr double kLookSeconds = 0.25;
  v1::TrainerEvent event;
  if (since_look_.Seconds() > kLookSeconds) {
    since_look_ = {};
    event.set_moved((python_hook_ && python_hook_->TakeProgress()) || has_output_);
    has_output_ = false;
    // A ddpctl.Job reports its own progress, and a frozen one must fall silent.
    if (event.moved() && !attached_) daemon_.Send(event);
  }
  std::optional<std::vector<v1::Stack>> stacks =
      python_hook_ ? python_hook_->TakeAnswers() : std::nullopt;
  if (!stacks) return;
  v1::Stacks& answer = *event.mutable_stacks();
  for (v1::Stack& stack : *stacks) {
    if (first_rank_) stack.set_rank(*first_rank_ + answer.stacks_size());
    *answer.add_stacks() = std::move(stack);
  }
  daemon_.Send(event);
}

absl::Status Launcher::Advance() {
  ReportWhereabouts();
  if (command_) {
    if (const std::optional<absl::Status> ending = command_->Ending()) {
      while (script_ && IsReadable(script_->fd())) OnScriptEvent();
      OnEnding(*ending);
      script_.reset();
      command_.reset();
    } else if (stopping_ ? !saving_ : !started_in_generation_) {
      command_->Terminate(stop_.interrupt() && !attached_);
    } else {
      command_->ReleaseOldErrors();
      ReportIfDying();
    }
  }
  if (exit_) return absl::OkStatus();

  if (!command_ && stopping_) Exit(Ending::stopped);
  // An attached script's own heartbeats show the daemon whether it is frozen.
  if (since_heartbeat_.Seconds() * 1000 >= kTickMilliseconds &&
      (!script_ || command_->terminating())) {
    daemon_.Send(heartbeat_);
    since_heartbeat_ = {};
  }
  if (stopping_ || assignment_.world_size() == 0 || (command_ && !started_in_generation_))
    return absl::OkStatus();

  if (assignment_.rank() == 0 && port_ == 0) {
    DDP_RETURN_IF_ERROR(OpenStore());
    v1::TrainerEvent event;
    event.set_generation(assignment_.generation());
    event.mutable_letter()->set_port(port_);
    for (int peer = 1; peer < assignment_.world_size(); ++peer) {
      event.mutable_letter()->set_peer(peer);
      daemon_.Send(event);
    }
  }
  return port_ != 0 && !started_in_generation_ ? Start() : absl::OkStatus();
}

void Launcher::OnCommand(const v1::TrainerCommand& command) {
  if (command.has_where()) {
    if (python_hook_) python_hook_->Ask(command_ ? command_->pids() : std::vector<pid_t>());
    return;
  }
  if (command.letter().port() != 0) {
    port_ = command.letter().port();
    return;
  }
  if (command.stop().kill()) return Exit(Ending::crashed);
  if (command.has_stop()) {
    stopping_ = true;
    stop_ = command.stop();
    saving_ = (command.stop().save() || command.stop().hand_over()) && script_;
    if (!saving_) return;
  } else if (command.has_assignment()) {
    assignment_ = command.assignment();
    port_ = 0;
    started_in_generation_ = attached_ && command_ && !command_->terminating();
    backlog_.clear();
    heartbeat_.Clear();
  }
  if (script_ && started_in_generation_) {
    script_->Send(command);
  } else {
    backlog_.push_back(command);
  }
}

void Launcher::Attach() {
  UniqueFd link = AcceptOwnUser(listener_);
  if (!link.valid() || !command_ || attached_ || command_->terminating()) return;
  attached_ = true;
  script_.emplace(std::move(link));
  v1::TrainerEvent news;
  news.set_attached(true);
  daemon_.Send(news);
  v1::TrainerCommand first;
  *first.mutable_prepare() = job_;
  script_->Send(first);
  for (const v1::TrainerCommand& command : std::exchange(backlog_, {})) script_->Send(command);
}

void Launcher::OnScriptEvent() {
  v1::TrainerEvent event;
  if (!script_->Receive(event)) return script_.reset();
  if (event.has_ready() && farewell_) return farewell_.reset();  // It begins another job.
  if (event.has_ready()) event.set_ready(kReady);
  if (event.has_refusal()) stopping_ = saving_ = false, stop_.Clear();
  if (event.has_exit()) {
    farewell_ = event.exit();
  } else {
    daemon_.Send(event);
  }
}

void Launcher::ReportIfDying() {
  if (!script_ || farewell_ || reported_dying_ || !command_->is_dying()) return;
  if (IsReadable(script_->fd())) return;  // That may be its farewell.
  v1::TrainerEvent event;
  event.set_dying(reported_dying_ = true);
  daemon_.Send(event);
}

void Launcher::OnEnding(const absl::Status& ending) {
  const bool succeeded = ending.ok() && farewell_ && farewell_->cause() == Ending::finished;
  if (command_->terminating() && !succeeded) return;
  // Even with status 0, it has not come to its end.
  if (!succeeded && WasEndedFromOutside(ending)) return Exit(Ending::stopped);
  if (!ending.ok()) return OnFailure(ending);
  command_->errors().Release();
  if (!attached_ && job_.spec().exact()) {
    Exit(Ending::job_error,
         "its command ended without training in Hugging Face's Trainer, Lightning's Trainer or a "
         "ddpctl.Job, which exact needs. For any other script, give --world-size without --exact.");
  } else if (!attached_) {
    heartbeat_.set_generation(assignment_.generation());
    heartbeat_.set_done(true);
    daemon_.Send(heartbeat_);
  } else if (!farewell_) {
    Exit(Ending::job_error,
         "its command left without finishing its ddpctl.Job. Call job.finish() before os._exit.");
  } else if (farewell_->cause() != Ending::unknown) {
    exit_ = farewell_;  // Of the scripts that finish, only the leading one gives a cause.
  }
}

void Launcher::OnFailure(const absl::Status& ending) {
  const TracebackFilter& errors = command_->errors();
  const bool killed = absl::StrContains(ending.message(), "killed");
  const bool explained = !errors.held().empty() || !killed;
  const std::string error = absl::StrCat("its command ", ending.message(),
                                         errors.summary().empty() ? ""
                                         : explained              ? ": "
                                                                  : "; its last output: ",
                                         errors.summary());
  if (!attached_ && assignment_.world_size() > 1 && errors.blames_a_peer()) {
    heartbeat_.set_generation(assignment_.generation());
    heartbeat_.set_stalled("lost a peer: " + error);
    return;
  }
  // An exception would only come again.
  const bool raised = farewell_ ? !killed || farewell_->cause() == Ending::job_error
                                : !killed && HasFixedRanks(job_.spec());
  const bool joining = farewell_ && farewell_->joining();
  const bool is_final = joining || (raised && !job_.spec().has_max_restarts());
  Exit(is_final ? Ending::job_error : Ending::crashed, error);
  exit_->set_joining(joining);
  if (first_rank_) exit_->set_rank(*first_rank_ + command_->culprit());
  exit_->mutable_traceback()->Add(errors.held().begin(), errors.held().end());
}

// Only the first files that a run hands in are kept, so this waits for the job's end.
void Launcher::ListWrittenFiles() {
  const bool is_over = stop_.outcome() != v1::Job::unknown || exit_->cause() == Ending::finished ||
                       exit_->cause() == Ending::job_error;
  const bool is_first = assignment_.world_size() > 0 && assignment_.rank() == 0;
  if (!folder_ || !is_over || !is_first) return;
  const std::vector<std::string> names = folder_->Written(kMaxWrittenFiles + 1);
  if (names.size() <= kMaxWrittenFiles)
    return exit_->mutable_written()->Add(names.begin(), names.end());
  Log(absl::StrCat("the command wrote more than ", Count(kMaxWrittenFiles, "file"),
                   ", so they cannot be downloaded"),
      true);
}

void Launcher::Log(const std::string& line, bool standard_error, std::optional<int> rank) {
  v1::TrainerEvent event;
  if (rank) event.set_rank(*rank);
  event.set_log(line);
  event.set_standard_error(standard_error);
  daemon_.Send(event);
}

void Launcher::Exit(Ending::Cause cause, const std::string& error) {
  exit_.emplace().set_cause(cause);
  exit_->set_error(Printable(error));
}

}  // namespace ddp
