#include "worker/daemon/supervisor.h"

#include <absl/time/time.h>
#include <spdlog/spdlog.h>

#include "common/base/text.h"

namespace ddp {
namespace {

constexpr auto kTimeToAnswer = std::chrono::seconds(2);

}  // namespace

void Supervisor::Connect(v1::Hello hello, Send send) {
  const std::lock_guard lock(mutex_);
  if (!incumbent_.run_id().empty()) *hello.mutable_incumbent() = incumbent_;
  if (probed_) {
    hello.mutable_device()->set_fingerprint(probed_->fingerprint());
    hello.mutable_device()->set_failed_probe(probed_->failed_probe());
  }
  v1::WorkerMessage message;
  *message.mutable_hello() = std::move(hello);
  send_ = std::move(send);
  send_(message);
}

void Supervisor::Disconnect() {
  const std::lock_guard lock(mutex_);
  send_ = nullptr;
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

void Supervisor::OnCommand(const v1::TrainerCommand& command) {
  if (command.has_prepare()) return Start(command);
  {
    const std::lock_guard lock(mutex_);
    if (command.assignment().world_size() > 0) incumbent_.set_has_state(true);
    told_to_stop_ |= command.has_stop();
    changed_.notify_all();
  }
  if (trainer_ != nullptr) trainer_->Tell(command);
}

void Supervisor::Start(const v1::TrainerCommand& command) {
  Discard();
  std::unique_lock lock(mutex_);
  if (leaving_) return;
  spdlog::info("job {}: starting a trainer", Printable(command.prepare().job_id()));
  incumbent_.set_run_id(command.prepare().run_id());
  incumbent_.set_ticket(command.prepare().ticket());
  running_ = true;
  told_to_stop_ = false;
  runs_command_ = !command.prepare().spec().command().empty();
  const auto& program = runs_command_ ? launcher_ : engine_;
  const auto sandbox = JobSandbox::Create(command.prepare(), roots_, keep_days_);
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
    provisioning_ = std::jthread(std::bind_front(&Supervisor::Provision, this));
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
  const std::lock_guard lock(mutex_);
  if (!stop.stop_requested()) refusal_ = Printable(job.status().message());
  trainer_->Kill();
}

void Supervisor::Discard() {
  provisioning_ = {};
  if (trainer_ != nullptr) trainer_->Kill();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !running_; });
  trainer_ = nullptr;
  incumbent_.Clear();
  sandbox_ = nullptr;
  refusal_.clear();
}

void Supervisor::OnEvent(v1::TrainerEvent event) {
  const std::lock_guard lock(mutex_);
  if (event.has_exit() && !refusal_.empty()) {
    event.mutable_exit()->set_cause(v1::TrainerExit::job_error);
    event.mutable_exit()->set_error(refusal_);
  }
  if (sandbox_ != nullptr) sandbox_->Translate(event);
  if (event.has_exit() && sandbox_ != nullptr) sandbox_->HandIn(event.exit(), artifacts_);
  if (event.has_exit()) event.mutable_exit()->clear_written();
  if (event.has_exit() && sandbox_ != nullptr) sandbox_->RemoveScratch();
  if (event.has_ready() && !event.has_device() && !runs_command_)
    event.mutable_device()->set_fingerprint("an earlier release");
  if (event.has_device() && !runs_command_) probed_ = event.device();
  if (runs_command_) event.clear_device();
  if (event.has_ready()) incumbent_.set_ready(event.ready());
  if (event.attached()) incumbent_.set_attached(true);
  if (event.has_exit()) {
    const v1::TrainerExit& exit = *incumbent_.mutable_exit() = event.exit();
    spdlog::info("trainer {}{}{}", v1::TrainerExit::Cause_Name(exit.cause()),
                 exit.error().empty() ? "" : ": ", Printable(exit.error()));
    running_ = false;
    changed_.notify_all();
  }
  v1::WorkerMessage message;
  message.mutable_report()->set_ticket(incumbent_.ticket());
  *message.mutable_report()->mutable_event() = event;
  if (send_) send_(message);
}

void Supervisor::Leave() {
  std::unique_lock lock(mutex_);
  leaving_ = true;
  if (send_) {
    v1::WorkerMessage message;
    message.set_leaving(true);
    send_(message);
    changed_.wait_for(lock, kTimeToAnswer, [this] { return !running_ || told_to_stop_; });
  }
  if (const auto trainer = trainer_; running_ && !told_to_stop_ && trainer != nullptr) {
    lock.unlock();
    v1::TrainerCommand command;
    command.mutable_stop()->set_save(true);
    trainer->Tell(command);
    lock.lock();
  }
  changed_.wait(lock, [this] { return !running_; });
}

}  // namespace ddp
