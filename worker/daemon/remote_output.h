#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "common/artifact/artifact.h"
#include "common/storage/object_store.h"
#include "ddp/v1/trainer.pb.h"

namespace ddp {

// A job's output in an object store. The trainer writes to a local folder, and this uploads what is
// finished there, on a thread of its own. A checkpoint exists once the OutputIndex lists it, and a
// later generation's claim on that index fences off every earlier one. Thread-safe.
class RemoteOutput {
 public:
  // It may be given a TrainerExit, if the job cannot go on.
  using Report = std::function<void(const v1::TrainerEvent&)>;

  RemoteOutput(const ObjectStore& store, ObjectPath path, const v1::Prepare& job, Report report);

  // Before training. It fails if the store refuses, or if the output is another run's.
  absl::Status Claim(const Patience& patience) const;
  // Writes each job's newest sound checkpoint into `folder`, as it lies in an output.
  absl::Status Fetch(const std::string& folder, const Patience& patience) const;

  // These two return at once. If the store is slower, only the latest and the best are uploaded.
  void Lead(int64_t generation);
  void Upload(int64_t generation, const v1::CheckpointPlace& place,
              std::vector<ArtifactFile> files);
  // Waits for the uploads, for as long as `goes_on` says. Returns whether the latest is stored.
  bool Flush(const std::function<bool()>& goes_on);
  // Ends them.
  void Close() { thread_ = {}; }

  // result.json goes last.
  absl::Status PutResults(int64_t generation, std::vector<ArtifactFile> files,
                          const Patience& patience) const;

 private:
  struct Task {
    int64_t generation = 0;
    v1::CheckpointPlace place;
    std::vector<ArtifactFile> files;  // None for a task that only claims.
  };

  absl::StatusOr<std::pair<v1::OutputIndex, std::string>> ReadIndex(const Patience& patience) const;
  absl::StatusOr<v1::OutputIndex> ChangeIndex(
      const std::function<absl::Status(v1::OutputIndex&)>& change, const Patience& patience) const;
  // Cancelled if a later generation has it.
  absl::StatusOr<v1::OutputIndex> ChangeAsLeader(
      int64_t generation, const std::function<void(v1::OutputIndex&)>& change,
      const Patience& patience) const;
  absl::Status TakeOver(v1::OutputIndex& index, const Patience& patience) const;
  absl::Status Store(const Task& task, const Patience& patience) const;
  absl::Status Prune(const v1::OutputIndex& index, const v1::CheckpointPlace& newest,
                     const Patience& patience) const;
  void Serve(const std::stop_token& closing);
  void Say(const std::string& text) const;

  const ObjectStore& store_;
  const ObjectPath path_;
  const v1::Prepare& job_;
  const Report report_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Task> waiting_;
  int64_t led_generation_ = 0;
  bool working_ = false;
  bool is_stored_ = true;
  std::jthread thread_;
};

}  // namespace ddp
