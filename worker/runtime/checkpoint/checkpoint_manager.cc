#include "worker/runtime/checkpoint/checkpoint_manager.h"

#include <algorithm>

#include "worker/runtime/comm/membership.h"
#include "worker/runtime/comm/whereabouts.h"

namespace ddp::runtime {

CheckpointManager::CheckpointManager(std::string output, v1::CheckpointSpec spec, Math math,
                                     RateChanges rates, Warn warn, OnWritten on_written)
    : output_(std::move(output)),
      spec_(std::move(spec)),
      math_(std::move(math)),
      rates_(std::move(rates)),
      warn_(std::move(warn)),
      on_written_(std::move(on_written)),
      thread_([this](const std::stop_token& closing) { Serve(closing); }) {}

bool CheckpointManager::IsDueAt(int64_t step) const {
  return !output_.empty() && spec_.every_steps() > 0 && step % spec_.every_steps() == 0;
}

bool CheckpointManager::IsOverdue() {
  const double every = spec_.every_seconds();
  if (output_.empty() || every == 0 || since_save_.Seconds() < every) return false;
  const std::lock_guard lock(mutex_);
  return waiting_.empty() && !writing_;
}

void CheckpointManager::Save(std::shared_ptr<const OutputFolder> folder, SavedState state,
                             CheckpointRanking ranking) {
  since_save_ = {};
  std::unique_lock lock(mutex_);
  const std::optional<int64_t> lost = MakeRoom(state.header.steps(), ranking.best_validation);
  waiting_.push_back({std::move(folder), std::move(state), std::move(ranking)});
  changed_.notify_all();
  if (!lost || std::exchange(has_warned_of_backlog_, true)) return;
  lock.unlock();
  warn_(absl::StrCat("no checkpoint of step ", *lost,
                     ": they are due faster than the disk takes them, so some are skipped. Raise "
                     "checkpoint.every_steps."));
}

std::optional<int64_t> CheckpointManager::MakeRoom(int64_t newest, std::optional<int64_t> best) {
  std::optional<int64_t> lost;
  int64_t count = 1;
  size_t bytes = 0;
  for (auto earlier = waiting_.end(); earlier != waiting_.begin();) {
    const int64_t step = (--earlier)->state.header.steps();
    if (step == best && step != newest) continue;
    if (step < newest && ++count <= spec_.keep()) {
      for (const absl::string_view part : earlier->state.values) bytes += part.size();
      if (bytes <= kMaxBacklogBytes) continue;
      lost = step;
    }
    earlier = waiting_.erase(earlier);
  }
  return lost;
}

void CheckpointManager::AwaitIdle() {
  const Doing doing("writing a checkpoint", -1, Doing::kLongWork);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return waiting_.empty() && !writing_; });
}

absl::Status CheckpointManager::Outcome() {
  AwaitIdle();
  const std::lock_guard lock(mutex_);
  return outcome_;
}

void CheckpointManager::NoteFailure(int64_t step, const std::string& problem, bool warns) {
  AwaitIdle();
  Postpone();
  if (warns) warn_(absl::StrCat("no checkpoint of step ", step, ": ", problem));
  const std::lock_guard lock(mutex_);
  outcome_ = BadInput(problem);
}

absl::StatusOr<bool> CheckpointManager::ReadNewest(
    const std::function<absl::Status(const SavedState&)>& take, std::optional<int64_t> before) {
  AwaitIdle();
  return ReadNewestCheckpoint(output_, math_, rates_, take, warn_, before);
}

void CheckpointManager::Serve(const std::stop_token& closing) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, closing, [this] { return !waiting_.empty(); })) {
    Request request = std::move(waiting_.front());
    waiting_.pop_front();
    writing_ = true;
    lock.unlock();
    const absl::Status written = Write(std::exchange(request, {}));
    lock.lock();
    outcome_ = written;
    writing_ = false;
    changed_.notify_all();
  }
}

absl::Status CheckpointManager::Write(const Request& request) const {
  const absl::Status written = WriteCheckpointFile(*request.folder, request.state, math_);
  if (written.ok()) {
    on_written_(request.state.header.steps(), RemoveOld(request));
  } else if (!IsPeerLost(written)) {
    warn_(absl::StrCat("no checkpoint of step ", request.state.header.steps(), ": ",
                       written.message()));
  }
  return written;
}

int64_t CheckpointManager::RemoveOld(const Request& request) const {
  // One from beyond this step is left alone. It will be reached again.
  std::vector<int64_t> steps;
  for (const auto& [step, path] : ListCheckpoints(output_)) {
    if (step > 0 && step <= request.state.header.steps()) steps.push_back(step);
  }
  std::optional<int64_t> best = request.ranking.best_validation;
  if (!best && request.ranking.training_loss && !steps.empty())
    best = std::ranges::min(steps, {}, request.ranking.training_loss);
  for (auto step = steps.begin(); steps.end() - step > spec_.keep(); ++step) {
    if (*step != best) request.folder->Remove(CheckpointName(*step));
  }
  const std::map<int64_t, std::string> kept = ListCheckpoints(output_);
  for (const auto& [step, path] : ListCheckpoints(output_, ".shards")) {
    if (step < request.state.header.steps() && !kept.contains(step))
      request.folder->Remove(ShardsName(step));
  }
  return best.value_or(0);
}

}  // namespace ddp::runtime
