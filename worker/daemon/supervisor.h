#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "ddp/v1/worker.pb.h"
#include "worker/daemon/outbox.h"
#include "worker/daemon/sandbox/job_sandbox.h"
#include "worker/daemon/trainer_process.h"

namespace ddp {

// Keeps the worker's trainer, which outlives any one connection to the coordinator.
// Call Leave from any thread, and the rest from the main one: a trainer dies with the thread that
// started it.
class Supervisor {
 public:
  // Without a `launcher`, it refuses jobs that have a command.
  Supervisor(std::vector<std::string> engine, std::vector<std::string> launcher, const Route& route,
             Roots roots, const Storage& storage, double keep_days)
      : engine_(std::move(engine)),
        launcher_(std::move(launcher)),
        roots_(std::move(roots)),
        storage_(storage),
        keep_days_(keep_days),
        artifacts_(route) {
    JobSandbox::Tidy(keep_days_);
  }
  ~Supervisor() { Discard(); }

  // Sends `hello` with the news of the trainer, and then every event until Disconnect.
  void Connect(v1::Hello hello, Outbox& outbox);
  void Disconnect();

  void OnWelcome(const v1::Welcome& welcome);
  void OnCommand(v1::TrainerCommand command);

  // Lets the coordinator move the work elsewhere, and returns once the trainer is gone.
  void Leave();

  // From any thread. It hangs if the runner does.
  bool IsMember();

 private:
  void Start(const v1::TrainerCommand& command);
  void Provision(const std::stop_token& stop);
  void Fail(const std::string& error);
  void OnSandboxEvent(const v1::TrainerEvent& event);
  void Discard();
  void FetchCheckpoint(const std::stop_token& stop);
  void OnEvent(v1::TrainerEvent event);
  void OnExit(v1::TrainerExit exit);
  // These two need the lock.
  void NoteStop(const v1::Stop& stop);
  void Report(const v1::TrainerEvent& event);

  const std::vector<std::string> engine_;
  const std::vector<std::string> launcher_;
  const Roots roots_;
  const Storage& storage_;
  const double keep_days_;
  const ArtifactClient artifacts_;
  TrainerProcess::Clock::duration patience_{};

  std::mutex mutex_;
  std::condition_variable changed_;
  Outbox* outbox_ = nullptr;
  v1::Incumbent incumbent_;
  std::optional<v1::Device> probed_;  // By the latest trainer that said so.
  bool running_ = false;
  bool runs_command_ = false;
  std::optional<v1::Stop> stop_;  // All that it has been told since its last refusal.
  Stopwatch since_stop_;
  int64_t generation_ = 0;     // The latest in whose name its trainer may write.
  std::string kept_artifact_;  // Of the latest assignment.
  std::map<int, v1::CheckpointPlace> checkpoints_;
  bool handing_in_ = false;
  std::stop_source exited_;
  std::stop_source discarding_;
  bool leaving_ = false;
  bool welcomed_ = false;
  std::string refusal_;  // Why the trainer never got its job.
  std::shared_ptr<JobSandbox> sandbox_;
  std::shared_ptr<TrainerProcess> trainer_;
  std::jthread provisioning_;
  std::jthread fetching_;  // Only the trainer's own thread uses it.
};

}  // namespace ddp
