#include "worker/daemon/outbox.h"

#include <algorithm>

#include <absl/strings/str_cat.h>

#include "common/base/text.h"

namespace ddp {
namespace {

constexpr size_t kMaxBytes = 16 << 20;
constexpr size_t kBytesBeforeWaiting = 1 << 18;
constexpr double kLongestWriteSeconds = 0.5;

size_t CostOf(const v1::WorkerMessage& message) {
  constexpr size_t kOverhead = 300;
  return message.ByteSizeLong() + kOverhead;
}

// The job goes on the same without it.
bool IsOnlyNews(const v1::WorkerMessage& message) {
  const v1::TrainerEvent& event = message.report().event();
  return !message.has_hello() && !message.has_leaving() &&
         (!message.has_report() || event.has_log() || event.has_progress() || event.has_times() ||
          event.has_moved());
}

}  // namespace

Outbox::Outbox(std::function<void(const v1::WorkerMessage&)> write)
    : write_(std::move(write)), thread_(std::bind_front(&Outbox::Serve, this)) {}

void Outbox::Post(v1::WorkerMessage message) {
  std::unique_lock lock(mutex_);
  while (message.report().event().has_log() && bytes_ > kBytesBeforeWaiting &&
         since_write_.Seconds() < kLongestWriteSeconds)
    changed_.wait_for(lock, std::chrono::milliseconds(50));
  bytes_ += CostOf(message);
  queue_.push_back(std::move(message));
  if (bytes_ > kMaxBytes) DropOldestNews();
  if (queue_.size() == 1) changed_.notify_all();
}

void Outbox::DropOldestNews() {
  std::erase_if(queue_, [this](const v1::WorkerMessage& message) {
    if (bytes_ <= kMaxBytes / 2 || !IsOnlyNews(message)) return false;
    bytes_ -= CostOf(message);
    dropped_lines_ += message.report().event().has_log() ? 1 : 0;
    return true;
  });
}

void Outbox::Drain(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, patience, [this] { return queue_.empty() && !writing_; });
}

void Outbox::Serve(const std::stop_token& closing) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, closing, [this] { return !queue_.empty(); }) &&
         !closing.stop_requested()) {
    v1::WorkerMessage message;
    if (dropped_lines_ > 0 && queue_.front().report().event().has_log()) {
      message = queue_.front();
      v1::TrainerEvent& notice = *message.mutable_report()->mutable_event();
      notice.set_standard_error(true);
      notice.set_log(absl::StrCat("warning: ", Count(std::exchange(dropped_lines_, 0), "line"),
                                  " of the log were dropped while the coordinator did not read"));
    } else {
      message = std::move(queue_.front());
      queue_.pop_front();
      bytes_ -= CostOf(message);
    }
    writing_ = true;
    since_write_ = {};
    lock.unlock();
    write_(message);
    lock.lock();
    writing_ = false;
    if (queue_.empty()) changed_.notify_all();
  }
}

}  // namespace ddp
