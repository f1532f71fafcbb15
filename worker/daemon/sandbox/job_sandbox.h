#pragma once

#include "common/os/subprocess.h"
#include "ddp/v1/trainer.pb.h"
#include "worker/daemon/artifact_client.h"
#include "worker/daemon/sandbox/leased_folder.h"
#include "worker/daemon/sandbox/roots.h"

namespace ddp {

// The files of one trainer on this host: its uploaded model or script, its output, and what it may
// touch.
class JobSandbox {
 public:
  // Removes what killed workers left, and what earlier jobs left more than `keep_days` ago.
  static void Tidy(double keep_days);
  static absl::StatusOr<std::shared_ptr<JobSandbox>> Create(const v1::Prepare& job,
                                                            const Roots& roots);

  JobSandbox(v1::Prepare job, const Roots& roots) : job_(std::move(job)), roots_(roots) {}
  ~JobSandbox() { RemoveScratch(); }

  const v1::Prepare& job() const { return job_; }
  const Subprocess::Environment& environment() const { return environment_; }
  int ruleset() const { return landlock_ ? landlock_->fd() : -1; }

  // Fetches the upload and checks the paths. Returns the job with this host's paths in it.
  absl::StatusOr<v1::Prepare> Provision(const ArtifactClient& artifacts,
                                        const std::stop_token& stop) const;

  // Puts the job's own paths in place of this host's.
  void Translate(v1::TrainerEvent& event) const;

  // Returns the folder that then has the artifact's files, which the trainer can read.
  absl::StatusOr<std::string> FetchCheckpoint(const ArtifactClient& artifacts,
                                              const std::string& id,
                                              const std::stop_token& stop) const;

  // What is to be handed in. There is nothing unless the job ships its files.
  std::vector<ArtifactFile> ResultFiles(const v1::TrainerExit& exit) const;
  std::vector<ArtifactFile> CheckpointFiles(const std::map<int, v1::CheckpointPlace>& by_job) const;
  // The worker's own folder, if the results lie nowhere else.
  std::string OnlyPlaceOfResults() const;

  // Once the trainer is gone. Thread-safe.
  void RemoveScratch() const;

 private:
  absl::Status MakeFolders();
  absl::Status CheckOwner(const std::string& output) const;
  void AddOutput(std::vector<ArtifactFile>& files) const;

  const v1::Prepare job_;
  const Roots& roots_;
  std::optional<LeasedFolder> upload_;
  std::optional<LeasedFolder> checkpoint_;
  std::optional<LeasedFolder> temporary_;
  std::string own_output_;  // Set if the job's is outside the roots.
  Subprocess::Environment environment_ = Subprocess::Inherited();
  std::optional<Landlock> landlock_;
};

}  // namespace ddp
