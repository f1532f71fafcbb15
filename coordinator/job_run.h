#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "coordinator/placement.h"
#include "ddp/v1/job_service.pb.h"

namespace ddp {

// One job's life, from the queue to its outcome.
class JobRun {
 public:
  JobRun(const std::string& id, const v1::JobSpec& spec, Turn& turn);

  const v1::Job& job() const { return job_; }
  int64_t generation() const { return generation_; }
  // Rises with every change that a watcher should see.
  int64_t revision() const { return revision_; }

  // Adds the job, and the log lines from number `next_line` on. Moves `next_line` past them.
  void Describe(int64_t& next_line, v1::JobUpdate& update) const;

  void SetWaitingFor(const std::string& reason, Turn& turn);
  void Start(const std::vector<const Seat*>& seats, Turn& turn);
  void OnEvent(int rank, const v1::TrainerEvent& event, Turn& turn);
  // The rank's worker is gone.
  void OnLost(int rank, const std::string& how, Turn& turn);
  void Fail(const std::string& error, Turn& turn) { Stop(v1::Job::failed, error, false, turn); }
  void Cancel(Turn& turn) { Stop(v1::Job::cancelled, "the job was cancelled", false, turn); }

 private:
  void OnExit(int rank, const v1::TrainerExit& exit, Turn& turn);
  // The first outcome stands, except that a cause replaces a symptom.
  void Stop(v1::Job::State outcome, const std::string& error, bool symptom, Turn& turn);
  void EndIfEmpty(Turn& turn);
  std::string Who(int rank) const;
  void Log(std::optional<int> rank, const std::string& text, Turn& turn);
  void Changed(Turn& turn);

  v1::Job job_;
  int64_t generation_ = 0;
  int64_t revision_ = 0;
  // By rank. Empty once that rank's trainer is gone.
  std::vector<std::optional<ConnectionId>> trainers_;
  int live_trainers_ = 0;
  v1::Job::State outcome_ = v1::Job::unknown;
  bool error_is_symptom_ = false;
  std::deque<v1::LogLine> log_;
  int64_t dropped_lines_ = 0;
};

}  // namespace ddp
