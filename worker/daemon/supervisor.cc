#include "worker/daemon/supervisor.h"

#include <absl/time/time.h>
#include <spdlog/spdlog.h>

#include "common/base/text.h"
#include "worker/daemon/hand_in.h"

namespace ddp {
namespace {

constexpr auto kTimeToAnswer = std::chrono::seconds(2);
constexpr double kSecondsToHandIn = 20;  // After a Stop, no further try begins later.

}  // namespace

void Supervisor::Connect(v1::Hello hello, Outbox& outbox) {
  const std::lock_guard lock(mutex_);
  if (!incumbent_.run_id().empty()) *hello.mutable_incumbent() = incumbent_;
  if (probed_) {
    hello.mutable_device()->set_fingerprint(probed_->fingerprint());
    hello.mutable_device()->set_failed_probe(probed_->failed_probe());
  }
  v1::WorkerMessage message;
  *message.mutable_hello() = std::move(hello);
  outbox_ = &outbox;
  outbox.Post(std::move(message));
}

void Supervisor::Disconnect() {
  const std::lock_guard lock(mutex_);
  outbox_ = nullptr;
  welcomed_ = false;
}

bool Supervisor::IsMember() {
  const std::lock_guard lock(mutex_);
  return welcomed_ && !leaving_;
}

void Supervisor::OnWelcome(const v1::Welcome& welcome) {
  patience_ = absl::ToChronoNanoseconds(absl::Seconds(welcome.heartbeat_timeout_seconds()));
  if (!welcome.keep_trainer()) Discard();
  const std::lock_guard lock(mutex_);
  welcomed_ = true;
}

void Supervisor::OnCommand(v1::TrainerCommand command) {
  if (command.has_prepare()) return Start(command);
  {
    const std::lock_guard lock(mutex_);
    if (const v1::Assignment& assignment = command.assignment(); assignment.world_size() > 0) {
      incumbent_.set_has_state(true);
      kept_artifact_ = assignment.checkpoint().artifact();
      if (assignment.rank() > 0) checkpoints_.clear();
      generation_ = assignment.generation();
      command.mutable_assignment()->set_asks_for_checkpoint(sandbox_ != nullptr &&
                                                            sandbox_->remote_output() != nullptr);
    }
    if (command.has_stop()) NoteStop(command.stop());
    if (command.has_where() && handing_in_) {
      v1::TrainerEvent event;
      v1::Stack& stack = *event.mutable_stacks()->add_stacks();
      stack.set_place("handing its files in to the coordinator");
      stack.set_may_take_long(true);
      Report(event);
    }
  }
  if (trainer_ != nullptr) trainer_->Tell(command);
}

void Supervisor::NoteStop(const v1::Stop& stop) {
  if (!stop_) since_stop_ = {};
  generation_ = std::max(generation_, stop.generation());
  (stop_ ? *stop_ : stop_.emplace()).MergeFrom(stop);
  changed_.notify_all();
}

void Supervisor::Start(const v1::TrainerCommand& command) {
  Discard();
  JobSandbox::Tidy(keep_days_);
  std::unique_lock lock(mutex_);
  if (leaving_) return;
  spdlog::info("job {}: starting a trainer", Printable(command.prepare().job_id()));
  incumbent_.set_run_id(command.prepare().run_id());
  incumbent_.set_ticket(command.prepare().ticket());
  running_ = true;
  runs_command_ = !command.prepare().spec().command().empty();
  const auto& program = runs_command_ ? launcher_ : engine_;
  const auto sandbox = JobSandbox::Create(
      command.prepare(), storage_, std::bind_front(&Supervisor::OnSandboxEvent, this), roots_);
  sandbox_ = sandbox.value_or(nullptr);
  auto started =
      program.empty() ? BadInput("it was started without --allow-commands")
      : !sandbox.ok()
          ? sandbox.status()
          : TrainerProcess::Start(program, sandbox_->environment(), sandbox_->ruleset(), patience_,
                                  [this](const v1::TrainerEvent& event) { OnEvent(event); });
  if (started.ok()) trainer_ = std::move(*started);
  lock.unlock();
  if (trainer_ != nullptr) {
    provisioning_ = std::jthread(&Supervisor::Provision, this, exited_.get_token());
    return;
  }
  v1::TrainerEvent failure;
  failure.mutable_exit()->set_cause(v1::TrainerExit::crashed);
  failure.mutable_exit()->set_error(Printable(started.status().message()));
  OnEvent(failure);
}

// On its own thread, since a download or a network disk must not keep a Stop waiting.
void Supervisor::Provision(const std::stop_token& stop) {
  const absl::StatusOr<v1::Prepare> job = sandbox_->Provision(artifacts_, stop);
  if (job.ok()) {
    v1::TrainerCommand command;
    *command.mutable_prepare() = *job;
    return trainer_->Tell(command);
  }
  if (!stop.stop_requested()) Fail(std::string(job.status().message()));
}

void Supervisor::Fail(const std::string& error) {
  const std::lock_guard lock(mutex_);
  refusal_ = Printable(error);
  trainer_->Kill();
}

void Supervisor::OnSandboxEvent(const v1::TrainerEvent& event) {
  event.has_exit() ? Fail(event.exit().error()) : OnEvent(event);
}

void Supervisor::Discard() {
  exited_.request_stop();
  provisioning_ = {};
  discarding_.request_stop();
  if (trainer_ != nullptr) trainer_->Kill();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !running_; });
  trainer_ = nullptr;
  incumbent_.Clear();
  sandbox_ = nullptr;
  refusal_.clear();
  stop_.reset();
  checkpoints_.clear();
  exited_ = {};
  discarding_ = {};
  generation_ = 0;
}

void Supervisor::FetchCheckpoint(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const std::string id = kept_artifact_;
  lock.unlock();
  const absl::StatusOr<std::string> folder = sandbox_->FetchCheckpoint(artifacts_, id, stop);
  if (stop.stop_requested()) return;
  // Starting over would silently replace what is in the store.
  if (!folder.ok() && sandbox_->remote_output() != nullptr)
    return Fail(absl::StrCat("output: ", folder.status().message()));
  if (!folder.ok()) {
    v1::TrainerEvent event;
    event.set_log("warning: cannot fetch the job's checkpoint: " +
                  Printable(folder.status().message()));
    OnEvent(event);
  }
  v1::TrainerCommand command;
  command.set_checkpoint_folder(folder.value_or(""));
  trainer_->Tell(command);
}

void Supervisor::OnEvent(v1::TrainerEvent event) {
  if (event.has_wants_checkpoint() || event.has_exit()) fetching_ = {};
  if (event.has_wants_checkpoint()) {
    fetching_ = std::jthread(std::bind_front(&Supervisor::FetchCheckpoint, this));
    return;
  }
  if (event.has_exit()) return OnExit(event.exit());
  const std::lock_guard lock(mutex_);
  if (event.has_checkpoint()) {
    checkpoints_[event.checkpoint().job_number()] = event.checkpoint();
    if (sandbox_->remote_output() != nullptr)
      sandbox_->UploadCheckpoint(generation_, event.checkpoint());
    return;
  }
  if (event.has_plan() && sandbox_->remote_output() != nullptr)
    sandbox_->remote_output()->Lead(event.generation());
  if (event.has_ready() && !event.has_device() && !runs_command_)
    event.mutable_device()->set_fingerprint("an earlier release");
  if (event.has_device() && !runs_command_) probed_ = event.device();
  if (runs_command_) event.clear_device();
  if (event.has_ready()) incumbent_.set_ready(event.ready());
  if (event.attached()) incumbent_.set_attached(true);
  if (event.has_refusal()) stop_.reset(), changed_.notify_all();
  sandbox_->Translate(event);
  Report(event);
}

void Supervisor::OnExit(v1::TrainerExit exit) {
  std::unique_lock lock(mutex_);
  exited_.request_stop();
  const v1::Stop stop = stop_.value_or(v1::Stop());
  if (!refusal_.empty() || (stop.kill() && !exit.has_result())) {
    exit.set_cause(refusal_.empty() ? v1::TrainerExit::crashed : v1::TrainerExit::job_error);
    exit.set_error(refusal_.empty() ? stop.reason() : refusal_);
  }
  if (sandbox_ != nullptr) {
    const bool is_wanted = stop.hand_in() || exit.cause() == v1::TrainerExit::job_error;
    const HandIn hand_in = {
        *sandbox_,
        generation_,
        artifacts_,
        is_wanted ? checkpoints_ : decltype(checkpoints_)(),
        std::bind_front(&Supervisor::OnEvent, this),
        [this, watch = Stopwatch()] {
          const std::lock_guard inner(mutex_);
          // A job that has succeeded loses nothing by waiting.
          return stop_ && (leaving_ || stop_->outcome() != v1::Job::succeeded) &&
                 std::min(since_stop_.Seconds(), watch.Seconds()) > kSecondsToHandIn;
        },
        discarding_.get_token()};
    handing_in_ = true;
    lock.unlock();
    hand_in.Run(exit);
    sandbox_->RemoveScratch();
    lock.lock();
    handing_in_ = false;
  }
  v1::TrainerEvent event;
  *event.mutable_exit() = std::move(exit);
  if (sandbox_ != nullptr) sandbox_->Translate(event);
  const v1::TrainerExit& last = *incumbent_.mutable_exit() = event.exit();
  spdlog::info("trainer {}{}{}", v1::TrainerExit::Cause_Name(last.cause()),
               last.error().empty() ? "" : ": ", Printable(last.error()));
  running_ = false;
  changed_.notify_all();
  Report(event);
}

void Supervisor::Report(const v1::TrainerEvent& event) {
  if (outbox_ == nullptr) return;
  v1::WorkerMessage message;
  message.mutable_report()->set_ticket(incumbent_.ticket());
  *message.mutable_report()->mutable_event() = event;
  outbox_->Post(std::move(message));
}

// A trainer that has refused an earlier Stop needs another.
void Supervisor::Leave() {
  std::unique_lock lock(mutex_);
  leaving_ = true;
  if (outbox_ != nullptr) {
    v1::WorkerMessage message;
    message.set_leaving(true);
    outbox_->Post(message);
  }
  while (running_) {
    if (outbox_ != nullptr)
      changed_.wait_for(lock, kTimeToAnswer, [this] { return !running_ || stop_; });
    if (const auto trainer = trainer_; running_ && !stop_) {
      v1::TrainerCommand command;
      command.mutable_stop()->set_save(true);
      NoteStop(command.stop());
      lock.unlock();
      if (trainer != nullptr) trainer->Tell(command);
      lock.lock();
    }
    changed_.wait(lock, [this] { return !running_ || !stop_; });
  }
  if (outbox_ != nullptr) outbox_->Drain(kTimeToAnswer);
}

}  // namespace ddp
