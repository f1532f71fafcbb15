#include "coordinator/core/job_record.h"

#include "common/base/text.h"
#include "common/job/job_check.h"

namespace ddp::coordinator {
namespace {

constexpr int64_t kStoredLogLines = 200;
constexpr int64_t kFinalLogLines = 2000;
constexpr int64_t kStoredLogBytes = 48 << 10;
constexpr int64_t kFinalLogBytes = 1 << 20;
constexpr size_t kLongestLogLine = 2000;
constexpr size_t kMaxJobEvents = 500;
constexpr Seconds kHistoryInterval = 60;
constexpr Seconds kTimeToReadLog = 60;

}  // namespace

JobRecord::JobRecord(v1::StoredJob stored)
    : stored_(std::move(stored)),
      history_(JobHistory::TakeFrom(stored_)),
      unstored_(!IsFinal(job().state())) {}

void JobRecord::Changed(EventContext& context, bool store) {
  ++revision_;
  unstored_ |= store;
  context.effects.jobs_changed = true;
}

void JobRecord::SetState(v1::Job::State state, EventContext& context) {
  if (job().state() == state) return;
  mutable_job().set_state(state);
  if (state != v1::Job::queued && state != v1::Job::waiting) mutable_job().clear_waiting_for();
  if (IsFinal(state)) mutable_job().set_end_time(context.now);
  if (state != v1::Job::starting && state != v1::Job::running) {
    mutable_job().clear_seconds_since_progress();
    mutable_job().clear_stall();
  }
  if (IsFinal(state) || state == v1::Job::paused || state == v1::Job::waiting) {
    Announce(
        v1::Event::changed, "",
        absl::StrCat(v1::Job::State_Name(state), job().error().empty() ? "" : ": ", job().error()),
        context);
  }
  Changed(context, true);
}

void JobRecord::SetProgress(const v1::Progress& progress, EventContext& context) {
  if (!job().has_first_step_time()) mutable_job().set_first_step_time(context.now);
  if (std::exchange(trained_in_, job().generation()) != job().generation() && job().has_progress())
    Log(std::nullopt, absl::StrCat("training again, at step ", progress.step()), context);
  *mutable_job().mutable_progress() = progress;
  history_.AddPoint(job(), context.now);
  Changed(context, false);
}

void JobRecord::Log(std::optional<int> rank, const std::string& text, EventContext& context,
                    bool standard_error) {
  v1::LogLine line;
  line.set_time(context.now);
  line.set_standard_error(standard_error);
  line.set_text(Printable(text.substr(0, kLongestLogLine)));
  if (rank) {
    line.set_rank(*rank);
  } else {
    context.effects.notes.push_back(absl::StrCat("job ", job().id(), ": ", line.text()));
  }
  history_.AddLine(std::move(line));
  Changed(context, false);
}

void JobRecord::Announce(v1::Event::Kind kind, const std::string& worker, const std::string& text,
                         EventContext& context) {
  Log(std::nullopt, text, context);
  history_.events.Add(context.Announce(kind, job().id(), worker, history_.log.items.back().text()),
                      kMaxJobEvents);
}

bool JobRecord::NeedsStoring(Seconds now) const {
  return unstored_ || (job().state() == v1::Job::running && now - stored_at_ > kHistoryInterval);
}

void JobRecord::Store(const std::vector<std::string>& workers, EventContext& context) {
  unstored_ = false;
  stored_at_ = context.now;
  stored_.mutable_workers()->Assign(workers.begin(), workers.end());
  v1::StoredJob& row = context.effects.stores.emplace_back(stored_);
  IsFinal(job().state()) ? history_.WriteTo(row, kFinalLogLines, kFinalLogBytes)
                         : history_.WriteTo(row, kStoredLogLines, kStoredLogBytes);
}

void JobRecord::ArchiveIfOld(Seconds now) {
  if (archived_ || !job().has_end_time() || now - job().end_time() < kTimeToReadLog) return;
  history_ = {};
  archived_ = true;
}

}  // namespace ddp::coordinator
