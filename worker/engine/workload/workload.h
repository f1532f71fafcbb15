#pragma once

#include <map>
#include <optional>

#include "common/job/schedule.h"
#include "ddp/v1/job.pb.h"
#include "worker/engine/backend/device.h"
#include "worker/engine/data/dataset.h"
#include "worker/engine/onnx/model.h"

namespace ddp::engine {

// kPredict's sums are the model's outputs, one after another.
enum class Phase { kTrain, kValidation, kTest, kPredict };

// A job's files, read and checked against each other: all that defines its math.
struct Workload {
  // `spec` has passed CheckJob. The graphs are for devices with these traits.
  static absl::StatusOr<Workload> Load(const v1::JobSpec& spec, const DeviceTraits& traits);
  // Without training: the file `weights` must hold all of them. The one phase's data is `data.test`
  // or, without that, the share that `data.validation_split` holds back.
  static absl::StatusOr<Workload> LoadTrained(const v1::JobSpec& spec, const std::string& weights,
                                              Phase phase, const DeviceTraits& traits);

  // What a device runs for a micro-batch of this size.
  absl::StatusOr<Graph> GraphFor(Phase phase, int64_t samples) const;

  // The sizes of a phase's batches: the full one, and a short last one.
  std::vector<int64_t> BatchSizes(Phase phase) const;

  const Dataset& train() const { return data.at(Phase::kTrain); }
  // The weights, then the optimizer's vectors.
  int64_t state_size() const { return std::ssize(model.weights()) + slots * model.trained_size(); }

  // What a checkpoint must share with the job to be continued, by job-file key.
  std::map<std::string, std::string> Math() const;
  // Equal on two workers if they read the same model and data.
  std::string ContentDigest() const;
  // A device's fingerprint, whether a CPU computes in bfloat16, and how this host decodes the job's
  // images if that can vary.
  std::string FingerprintOn(const std::string& device) const;
  // What a result records of the model and the data.
  v1::JobResult Provenance() const;
  // Without what depends on the workers.
  v1::TrainingPlan Plan() const;

  v1::JobSpec spec;
  Model model;
  std::map<Phase, Dataset> data;
  Schema schema;
  int64_t micro_batch = 0;
  FusedAttention fused_attention = FusedAttention::kNone;
  NodeTest stays_float32 = nullptr;
  std::vector<std::string> warnings;
  // For training only.
  Schedule schedule;
  Update update;
  int slots = 0;
  int64_t skipped = 0;
  std::string model_digest;
};

}  // namespace ddp::engine
