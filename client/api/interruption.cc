#include "client/api/interruption.h"

#include <unistd.h>

#include <csignal>
#include <future>
#include <iostream>

namespace ddp {
namespace {

constexpr auto kTimeToAnswer = std::chrono::seconds(2);

[[noreturn]] void Leave(int signal, const std::string& words = "") {
  std::cerr << words;
  _exit(kSignalExitBase + signal);
}

}  // namespace

absl::StatusOr<v1::Job> Interruption::Submit(const CoordinatorClient& client,
                                             const v1::SubmitJobRequest& request) {
  std::unique_lock lock(mutex_);
  client_ = client;
  lock.unlock();
  DDP_ASSIGN_OR_RETURN(v1::Job job, client.Submit(request));
  lock.lock();
  job_id_ = job.id();
  submitted_.notify_all();
  return job;
}

// It never blocks, so that a second signal is always heard.
void Interruption::OnSignal(int signal) {
  const std::lock_guard lock(mutex_);
  if (signal == SIGHUP && !is_local_ && !job_id_.empty())
    Leave(signal, absl::StrCat("job ", job_id_, " goes on; follow it with: ddpctl logs --follow ",
                               job_id_, "\n"));
  if (!client_ || (signal == SIGHUP && !is_local_) || signal_.exchange(signal) != 0) Leave(signal);
  cancelling_ = std::jthread(&Interruption::Cancel, this, signal);
}

void Interruption::Cancel(int signal) {
  std::unique_lock lock(mutex_);
  if (!submitted_.wait_for(lock, kTimeToAnswer, [this] { return !job_id_.empty(); }) || !client_)
    Leave(signal,
          "the coordinator has not answered; `ddpctl jobs` will show whether the job arrived\n");
  std::future<void> answer =
      std::async(std::launch::async, [client = *client_, id = job_id_, signal] {
        client.Cancel(id, signal == SIGINT).IgnoreError();
      });
  lock.unlock();
  if (answer.wait_for(kTimeToAnswer) != std::future_status::ready && !is_local_)
    Leave(
        signal,
        absl::StrCat(
            "the coordinator has not answered, so the job may go on. Stop it with: ddpctl cancel ",
            job_id_, "\n"));
}

}  // namespace ddp
