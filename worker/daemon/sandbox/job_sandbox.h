#pragma once

#include "common/os/subprocess.h"
#include "ddp/v1/trainer.pb.h"
#include "worker/daemon/artifact_client.h"
#include "worker/daemon/sandbox/roots.h"

namespace ddp {

// The files of one trainer on this host: its uploaded model or script, its output, and what it may
// touch.
class JobSandbox {
 public:
  // Also clears out what earlier jobs left more than `keep_days` ago.
  static absl::StatusOr<std::shared_ptr<JobSandbox>> Create(const v1::Prepare& job,
                                                            const Roots& roots, double keep_days);

  JobSandbox(v1::Prepare job, const Roots& roots) : job_(std::move(job)), roots_(roots) {}

  const Subprocess::Environment& environment() const { return environment_; }
  int ruleset() const { return landlock_ ? landlock_->fd() : -1; }

  // Fetches the upload and checks the paths. Returns the job with this host's paths in it.
  absl::StatusOr<v1::Prepare> Provision(const ArtifactClient& artifacts,
                                        const std::stop_token& stop) const;

  // Puts the job's own paths in place of this host's.
  void Translate(v1::TrainerEvent& event) const;

  // Starts the results on their way, if the job ships them.
  void HandIn(const v1::TrainerExit& exit, ArtifactClient& artifacts) const;

  // Once the trainer is gone. Thread-safe.
  void RemoveScratch() const;

 private:
  absl::Status MakeFolders();
  void AddOutput(std::vector<ArtifactFile>& files) const;

  const v1::Prepare job_;
  const Roots& roots_;
  std::optional<ScratchFolder> upload_;
  std::optional<ScratchFolder> temporary_;
  std::string own_output_;  // Set if the job's is outside the roots.
  Subprocess::Environment environment_ = Subprocess::Inherited();
  std::optional<Landlock> landlock_;
};

}  // namespace ddp
