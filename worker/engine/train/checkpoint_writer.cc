#include "worker/engine/train/checkpoint_writer.h"

#include <algorithm>

#include "worker/engine/train/checkpoint.h"

namespace ddp::engine {

CheckpointWriter::CheckpointWriter(const Workload& workload, std::string fingerprint, Warn warn)
    : workload_(workload),
      fingerprint_(std::move(fingerprint)),
      warn_(std::move(warn)),
      thread_([this](const std::stop_token& closing) { Serve(closing); }) {}

void CheckpointWriter::Save(std::shared_ptr<const runtime::OutputFolder> folder,
                            std::shared_ptr<const TrainingState> state) {
  const std::lock_guard lock(mutex_);
  folder_ = std::move(folder);
  pending_ = std::move(state);
  changed_.notify_all();
}

void CheckpointWriter::AwaitIdle() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return pending_ == nullptr && !writing_; });
}

void CheckpointWriter::Serve(const std::stop_token& closing) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, closing, [this] { return pending_ != nullptr; })) {
    const auto folder = folder_;
    const auto state = std::exchange(pending_, nullptr);
    writing_ = true;
    lock.unlock();
    const absl::Status written = Write(*folder, *state);
    if (!written.ok() && !absl::IsUnavailable(written)) {
      warn_(absl::StrCat("no checkpoint of step ", state->steps(), ": ", written.message()));
    }
    lock.lock();
    writing_ = false;
    changed_.notify_all();
  }
}

absl::Status CheckpointWriter::Write(const runtime::OutputFolder& folder,
                                     const TrainingState& state) const {
  DDP_RETURN_IF_ERROR(WriteCheckpoint(folder, workload_, state, fingerprint_));
  // One from beyond this step is left alone. It will be reached again.
  std::vector<int64_t> steps;
  for (const auto& [step, path] : runtime::ListCheckpoints(workload_.spec.output())) {
    if (step > 0 && step <= state.steps()) steps.push_back(step);
  }
  const Schedule& schedule = workload_.schedule;
  const int64_t chosen = BestOf(state.validations, workload_.spec.evaluation().early_stopping());
  const auto loss = [&](int64_t step) {
    if (chosen >= 0) return step == state.validations[chosen].step ? 0.0 : 1.0;
    return Summarize(state.history, {std::max<int64_t>(step - schedule.steps_per_epoch(), 0), step})
        .mean_loss();
  };
  const auto best = std::min_element(steps.begin(), steps.end(),
                                     [&](int64_t a, int64_t b) { return loss(a) < loss(b); });
  for (auto step = steps.begin(); steps.end() - step > workload_.spec.checkpoint().keep(); ++step) {
    if (step != best) folder.Remove(runtime::CheckpointName(*step));
  }
  return absl::OkStatus();
}

}  // namespace ddp::engine
