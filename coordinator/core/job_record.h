#pragma once

#include <optional>

#include "coordinator/core/effects.h"
#include "coordinator/core/history.h"

namespace ddp::coordinator {

// What the database and the watchers know of a job: its state, its log and its timeline.
class JobRecord {
 public:
  explicit JobRecord(v1::StoredJob stored);

  const v1::Job& job() const { return stored_.job(); }
  const v1::StoredJob& stored() const { return stored_; }
  const JobHistory& history() const { return history_; }
  JobHistory& mutable_history() { return history_; }
  // Rises with every change that a watcher should see.
  int64_t revision() const { return revision_; }

  // Follow a change with Changed, or with MarkUnstored if no watcher need see it.
  v1::Job& mutable_job() { return *stored_.mutable_job(); }
  v1::StoredJob& mutable_stored() { return stored_; }
  void Changed(EventContext& context, bool store);
  void MarkUnstored() { unstored_ = true; }

  void SetState(v1::Job::State state, EventContext& context);
  void SetProgress(const v1::Progress& progress, EventContext& context);
  void Log(std::optional<int> rank, const std::string& text, EventContext& context,
           bool standard_error = false);
  // Logs it, and puts it on the job's timeline. `worker` may be empty.
  void Announce(v1::Event::Kind kind, const std::string& worker, const std::string& text,
                EventContext& context);

  bool NeedsStoring(Seconds now) const;
  // `workers` are those that have one of its trainers.
  void Store(const std::vector<std::string>& workers, EventContext& context);

  // Once its watchers have had time to read it, a finished job leaves its history to the database.
  void ArchiveIfOld(Seconds now);
  bool archived() const { return archived_; }

 private:
  v1::StoredJob stored_;
  JobHistory history_;
  int64_t revision_ = 0;
  bool unstored_;
  Seconds stored_at_ = 0;
  bool archived_ = false;
  int64_t trained_in_ = 0;  // The latest generation that finished a step.
};

}  // namespace ddp::coordinator
