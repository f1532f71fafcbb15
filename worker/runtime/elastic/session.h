#pragma once

#include <atomic>
#include <optional>

#include "worker/runtime/checkpoint/checkpoint_manager.h"
#include "worker/runtime/elastic/messages.h"
#include "worker/runtime/elastic/recovery_plan.h"
#include "worker/runtime/elastic/supervisor_link.h"
#include "worker/runtime/elastic/train_state.h"
#include "worker/runtime/output/run_recorder.h"

namespace ddp::runtime {

struct RunSettings {
  CommitRule commit_rule = CommitRule::kRedo;
  std::string run_id;
  std::string output;  // A script may have none.
  bool resume = false;
  v1::CheckpointSpec checkpoint;
  Math math;
  std::string fingerprint;
  RateChanges rates;
  v1::JobResult provenance;  // What each result starts from.
  std::string owner;
  int job_number = 1;  // Among a script's.
};

// One rank's part in a job, through all of its generations. The engine and PyTorch scripts both
// train inside one. A generation goes: AwaitGeneration, Join, HandOver, and then steps, until
// something fails with PeerLost and the trainer calls Stall.
class ElasticSession {
 public:
  ElasticSession(SupervisorLink& link, RunSettings settings);
  ~ElasticSession() { checkpoints_ = nullptr; }  // Its thread uses the other members.

  // Waits for a place in a new generation. Returns the order to stop, if that comes instead.
  std::optional<v1::Stop> AwaitGeneration();

  // Connects, and agrees on the newest state that the ranks have. If they have none, rank 0 reads a
  // checkpoint. The plan's holders are then the members.
  absl::StatusOr<RecoveryPlan> Join(TrainState& state);

  // Makes the plan's receivers members too. Every holder and receiver must call it. `needs` says
  // which shards each rank is to have.
  absl::Status HandOver(const RecoveryPlan& plan, TrainState& state, const ShardMap& needs = {});

  // For a script's next job, which has an output and a history of its own. The members stay.
  void Reopen(RunSettings settings);
  // The leading rank hands that job's checkpoint, or else its own state, to the other members.
  absl::Status ShareFirstState(TrainState& state);

  // Leaves the generation, and tells the supervisor why.
  void Stall(const absl::Status& peer_lost);
  // Makes this rank the only member, to write a checkpoint in the name of a stop's generation.
  void GoOnAlone(int64_t generation);

  // After the checkpoint that a Stop asked for. If `saved` is an error and the Stop allows it, this
  // tells the supervisor and returns true: the rank then waits for the next generation.
  bool RefusesToLeave(const absl::Status& saved);
  // The same for a Stop with `hand_over`, which every member calls after a checkpoint in shards. If
  // that is not on disk, the ranks that may refuse stay. Returns whether this one is to go.
  absl::StatusOr<bool> SettleNotice();
  std::optional<v1::Stop> Notice() { return link_.Notice(); }

  // Each member's message, in the order of the members.
  template <typename Message>
  absl::StatusOr<std::vector<Message>> AllGather(Message own) {
    if (members_.size() == 1) return std::vector<Message>{std::move(own)};
    return AllGatherMessages(*group_, members_, std::move(own));
  }

  // The leading rank claims the output and the recorder, and the others let go of them.
  absl::Status FollowLead();
  // Null unless this rank has claimed an output.
  const std::shared_ptr<OutputFolder>& output() const { return output_; }
  // For a rank whose output is on another disk than the leading rank's. For this generation, it
  // then writes checkpoints too.
  absl::Status MirrorCheckpoints();
  bool writes_checkpoints() const {
    return output_ != nullptr || mirrored_generation_ == generation_;
  }
  // It returns at once. Only a rank that writes checkpoints does anything.
  void SaveCheckpoint(SavedState state, CheckpointRanking ranking);

  // Sends an event in the generation's name.
  void Report(v1::TrainerEvent event);

  int64_t generation() const { return generation_; }
  // The one on which its peers reach it.
  const std::string& address() const { return order_.command.assignment().address(); }
  int rank() const { return rank_; }
  // The ranks that have the job's state. The first one leads.
  const std::vector<int>& members() const { return members_; }
  bool leads() const { return !members_.empty() && members_[0] == rank_; }
  bool is_connected() const { return group_ != nullptr; }
  // Only while it is connected.
  ProcessGroup& group() const { return *group_; }
  // It fires when another order has come.
  const std::stop_token& over() const { return order_.over; }
  // Whether Join failed because this rank does not fit a job that is under way.
  bool was_refused() const { return refused_; }

  const RunSettings& settings() const { return settings_; }
  RunRecorder& recorder() { return *recorder_; }
  CheckpointManager& checkpoints() { return *checkpoints_; }

 private:
  absl::Status CheckAccepted(const RecoveryPlan& plan, std::span<const v1::StateOffer> offers);
  absl::Status RestoreTogether(TrainState& state, std::vector<v1::StateOffer>& offers);
  // Returns the checkpoint if it lists shard files, which are then still to be read.
  absl::StatusOr<std::optional<SavedState>> Restore(TrainState& state,
                                                    bool needs_checkpoint_to_resume,
                                                    std::optional<int64_t> before = {});
  absl::Status FetchKeptCheckpoint();
  absl::Status CheckNothingIsLost(int64_t restored_step);
  absl::StatusOr<std::shared_ptr<OutputFolder>> ClaimOutput();
  void ReportCheckpoint(int64_t step, int64_t best_step);
  absl::Status RestoreShards(TrainState& state, const SavedState& manifest);
  absl::Status SendReplicated(const RecoveryPlan& plan, TrainState& state,
                              TrainState::Delivery& delivery);
  void Resign();

  SupervisorLink& link_;
  RunSettings settings_;
  std::unique_ptr<RunRecorder> recorder_;
  std::unique_ptr<CheckpointManager> checkpoints_;

  SupervisorLink::Order order_;
  int64_t generation_ = 0;
  int rank_ = 0;
  std::unique_ptr<ProcessGroup> group_;
  std::vector<int> members_;
  bool refused_ = false;
  std::optional<int64_t> led_generation_;
  std::shared_ptr<OutputFolder> output_;
  std::optional<int64_t> mirrored_generation_;
  std::atomic<bool> only_mirrors_ = false;  // Its checkpoints then lack some of their shards.
  std::shared_ptr<OutputFolder> mirror_;
};

}  // namespace ddp::runtime
