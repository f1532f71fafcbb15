#pragma once

#include "common/os/subprocess.h"
#include "common/storage/stager.h"
#include "ddp/v1/trainer.pb.h"
#include "worker/daemon/artifact_client.h"
#include "worker/daemon/remote_output.h"
#include "worker/daemon/sandbox/leased_folder.h"
#include "worker/daemon/sandbox/roots.h"
#include "worker/daemon/storage.h"

namespace ddp {

// The files of one trainer on this host: its uploaded model or script, its output, and what it may
// touch.
class JobSandbox {
 public:
  // Removes what killed workers left, and what earlier jobs left more than `keep_days` ago.
  static void Tidy(double keep_days);
  static absl::StatusOr<std::shared_ptr<JobSandbox>> Create(const v1::Prepare& job,
                                                            const Storage& storage,
                                                            RemoteOutput::Report report,
                                                            const Roots& roots);

  JobSandbox(v1::Prepare job, const Storage& storage, RemoteOutput::Report report,
             const Roots& roots);
  ~JobSandbox() { RemoveScratch(); }

  const v1::Prepare& job() const { return job_; }
  const Subprocess::Environment& environment() const { return environment_; }
  int ruleset() const { return landlock_ ? landlock_->fd() : -1; }

  // Null unless the job's output is in an object store.
  RemoteOutput* remote_output() const { return remote_output_.get(); }
  // Passes a checkpoint on to that.
  void UploadCheckpoint(int64_t generation, const v1::CheckpointPlace& place) const;

  // Fetches the upload and the objects, and checks the paths. Returns the job with this host's
  // paths in it.
  absl::StatusOr<v1::Prepare> Provision(const ArtifactClient& artifacts,
                                        const std::stop_token& stop);

  // Puts the job's own paths in place of this host's.
  void Translate(v1::TrainerEvent& event) const;

  // Returns the folder that then has the files of that artifact and of the object store's newest
  // checkpoint, which the trainer can read.
  absl::StatusOr<std::string> FetchCheckpoint(const ArtifactClient& artifacts,
                                              const std::string& id,
                                              const std::stop_token& stop) const;

  // What is to be handed in.
  std::vector<ArtifactFile> OutputFiles() const;
  std::vector<ArtifactFile> ResultFiles(const v1::TrainerExit& exit) const;
  std::vector<ArtifactFile> CheckpointFiles(const std::map<int, v1::CheckpointPlace>& by_job) const;
  // The worker's own folder, if the results lie nowhere else.
  std::string OnlyPlaceOfResults() const;

  // Once the trainer is gone. Thread-safe.
  void RemoveScratch();

 private:
  absl::Status MakeFolders();
  absl::Status CheckOwner(const std::string& output) const;
  absl::Status MakeCaches();
  absl::Status Confine();
  Patience PatienceWithStore(const std::stop_token& stop) const;

  const v1::Prepare job_;
  const Roots& roots_;
  const Storage& storage_;
  const RemoteOutput::Report report_;
  Stager stager_;
  std::optional<LeasedFolder> local_output_;  // With a remote one.
  std::optional<LeasedFolder> upload_;
  std::optional<LeasedFolder> checkpoint_;
  std::optional<LeasedFolder> temporary_;
  std::string own_output_;  // Set if the job's is outside the roots, or in an object store.
  Subprocess::Environment environment_ = Subprocess::Inherited();
  std::optional<Landlock> landlock_;
  std::unique_ptr<RemoteOutput> remote_output_;
};

}  // namespace ddp
