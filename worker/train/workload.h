#pragma once

#include <map>
#include <optional>

#include "common/schedule.h"
#include "ddp/v1/job.pb.h"
#include "worker/data/dataset.h"
#include "worker/graph/model.h"

namespace ddp {

enum class Phase { kTrain, kTest };

// A job's files, read and checked against each other: all that defines its math.
struct Workload {
  // `spec` has passed CheckJob.
  static absl::StatusOr<Workload> Load(const v1::JobSpec& spec);

  // What a device runs for a micro-batch of this size.
  absl::StatusOr<Graph> GraphFor(Phase phase, int64_t samples) const;

  // What a checkpoint must share with the job to be continued, by job-file key.
  std::map<std::string, std::string> Math() const;

  // Equal on two workers if they read the same model and data.
  std::string ContentDigest() const { return model_digest + train_digest + test_digest; }

  // Without what depends on the workers.
  v1::TrainingPlan Plan() const;

  v1::JobSpec spec;
  Model model;
  Dataset train;
  std::optional<Dataset> test;
  Shape input_shape;
  Schedule schedule;
  int64_t micro_batch = 0;
  std::string model_digest;
  std::string train_digest;
  std::string test_digest;
};

}  // namespace ddp
