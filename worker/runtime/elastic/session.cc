#include "worker/runtime/elastic/session.h"

#include <algorithm>

#include "common/base/text.h"
#include "worker/runtime/comm/whereabouts.h"
#include "worker/runtime/elastic/consistency.h"
#include "worker/runtime/elastic/shard_checkpoint.h"

namespace ddp::runtime {
namespace {

// Rank 0's, if it has one.
absl::StatusOr<std::optional<SavedState>> BroadcastManifest(ProcessGroup& group,
                                                            const std::optional<SavedState>& own) {
  DDP_ASSIGN_OR_RETURN(
      v1::CheckpointHeader header,
      BroadcastMessage(group, group.AllRanks(), own ? own->header : v1::CheckpointHeader()));
  if (header.shards().empty()) return std::nullopt;
  const auto bytes = std::make_shared<std::string>(own ? own->values[0] : "");
  DDP_ASSIGN_OR_RETURN(*bytes, Broadcast(group, group.AllRanks(), *bytes));
  return SavedState{std::move(header), {*bytes}, bytes};
}

// A host may have a manifest, and only some of its shards.
bool HasAllFiles(const std::string& output, int64_t step) {
  const absl::StatusOr<SavedState> saved = ReadCheckpointFile(output + "/" + CheckpointName(step));
  if (!saved.ok() || !saved->header.is_manifest()) return saved.ok();
  const std::vector<std::string> names = ListFolder(output + "/" + ShardsName(step));
  // Only the script knows the files of its own.
  return !saved->header.shards().empty() &&
         std::ranges::all_of(saved->header.shards(), [&](const v1::ShardFile& file) {
           return std::ranges::count(names, file.name()) > 0;
         });
}

}  // namespace

ElasticSession::ElasticSession(SupervisorLink& link, RunSettings settings) : link_(link) {
  Reopen(std::move(settings));
}

// The engine can make its history's lines again from its state. A script's are part of its state.
void ElasticSession::Reopen(RunSettings settings) {
  Resign();
  mirrored_generation_.reset();
  checkpoints_ = nullptr;  // Its thread uses the recorder.
  settings_ = std::move(settings);
  v1::JobResult provenance = settings_.provenance;
  provenance.set_fingerprint(settings_.fingerprint);
  recorder_ = std::make_unique<RunRecorder>(
      [this](const v1::TrainerEvent& event) { link_.Report(event); }, std::move(provenance),
      settings_.commit_rule == CommitRule::kBarrier && !settings_.output.empty());
  checkpoints_ = std::make_unique<CheckpointManager>(
      settings_.output, settings_.checkpoint, settings_.math, settings_.rates,
      [this](const std::string& text) { recorder_->Warn(text); },
      [this](int64_t step, int64_t best_step) {
        if (!only_mirrors_) ReportCheckpoint(step, best_step);
      });
}

absl::Status ElasticSession::ShareFirstState(TrainState& state) {
  if (leads()) DDP_RETURN_IF_ERROR(Restore(state, /*needs_checkpoint_to_resume=*/false).status());
  return HandOver({.version = state.Offer().version(),
                   .holders = {members_[0]},
                   .receivers = {members_.begin() + 1, members_.end()}},
                  state);
}

std::optional<v1::Stop> ElasticSession::AwaitGeneration() {
  do {
    order_ = link_.NextOrder();
    group_ = nullptr;  // Not before: a peer may still have been reading what this rank sent last.
    if (order_.command.has_stop()) return order_.command.stop();
  } while (order_.command.assignment().world_size() == 0);
  generation_ = order_.command.assignment().generation();
  const bool led = leads();
  rank_ = order_.command.assignment().rank();
  // Until the ranks have agreed, it goes on leading if it did.
  members_.assign(led ? 1 : 0, rank_);
  return std::nullopt;
}

absl::StatusOr<RecoveryPlan> ElasticSession::Join(TrainState& state) {
  DDP_ASSIGN_OR_RETURN(group_, link_.Connect(order_));
  DDP_ASSIGN_OR_RETURN(std::vector<v1::StateOffer> offers,
                       AllGatherMessages(*group_, group_->AllRanks(), state.Offer()));
  RecoveryPlan plan = PlanRecovery(offers, state.ShardedRanges(), settings_.commit_rule);
  DDP_RETURN_IF_ERROR(CheckAccepted(plan, offers));
  if (!plan.version) {
    DDP_RETURN_IF_ERROR(RestoreTogether(state, offers));
    plan = PlanRecovery(offers, state.ShardedRanges(), settings_.commit_rule);
  }
  members_ = plan.holders;
  return plan;
}

// A job that is under way goes on without a rank that differs. A new one fails on every rank.
absl::Status ElasticSession::CheckAccepted(const RecoveryPlan& plan,
                                           std::span<const v1::StateOffer> offers) {
  for (const int rank : plan.refused) {
    if (plan.version && rank != rank_) continue;
    refused_ = plan.version.has_value();
    return CheckSameDescription(plan.source(), offers[plan.source()].description(), rank,
                                offers[rank].description());
  }
  return absl::OkStatus();
}

absl::Status ElasticSession::RestoreTogether(TrainState& state,
                                             std::vector<v1::StateOffer>& offers) {
  int64_t furthest = 0;
  for (const v1::StateOffer& offer : offers) furthest = std::max(furthest, offer.version().step());
  if (rank_ > 0) DDP_RETURN_IF_ERROR(state.Restart(nullptr));
  for (std::optional<int64_t> before;;) {
    std::optional<SavedState> manifest;
    if (rank_ == 0) {
      DDP_ASSIGN_OR_RETURN(manifest, Restore(state, /*needs_checkpoint_to_resume=*/true, before));
    }
    DDP_ASSIGN_OR_RETURN(manifest, BroadcastManifest(*group_, manifest));
    if (!manifest) break;
    const absl::Status read = RestoreShards(state, *manifest);
    if (read.ok()) break;
    if (!absl::IsDataLoss(read)) return read;
    before = manifest->header.steps();
    if (rank_ == 0)
      recorder_->Warn(absl::StrCat(read.message(), ", so that checkpoint is skipped"));
  }
  DDP_ASSIGN_OR_RETURN(offers, AllGatherMessages(*group_, group_->AllRanks(), state.Offer()));
  int64_t restored = 0;
  for (const v1::StateOffer& offer : offers) restored = std::max(restored, offer.version().step());
  if (rank_ == 0 && furthest > restored) {
    recorder_->Warn(absl::StrCat("no worker has a part of the state of step ", furthest,
                                 "; going back to step ", restored));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<SavedState>> ElasticSession::Restore(TrainState& state,
                                                                  bool needs_checkpoint_to_resume,
                                                                  std::optional<int64_t> before) {
  const Doing doing("reading a checkpoint", -1, Doing::kLongWork);
  const std::string& output = settings_.output;
  if (!before) DDP_RETURN_IF_ERROR(FetchKeptCheckpoint());
  const bool ours = !output.empty() && OutputFolder::BelongsTo(output, settings_.run_id);
  std::optional<SavedState> manifest;
  int64_t step = 0;
  const auto take = [&](const SavedState& saved) {
    step = saved.header.steps();
    if (saved.header.shards().empty()) return state.Restart(&saved);
    manifest = saved;
    return absl::OkStatus();
  };
  bool found = false;
  if (!output.empty() && (ours || settings_.resume)) {
    DDP_ASSIGN_OR_RETURN(found, checkpoints_->ReadNewest(take, before));
  }
  DDP_RETURN_IF_ERROR(CheckNothingIsLost(found ? step : 0));
  if (!found && !output.empty() && settings_.resume && !ours && needs_checkpoint_to_resume) {
    return BadInput("output: ", output,
                    " has no sound checkpoint to resume from. Check the path, or start without "
                    "resuming.");
  }
  if (found) ReportCheckpoint(step, 0);
  if (!found || manifest) DDP_RETURN_IF_ERROR(state.Restart(nullptr));
  return manifest;
}

// With shared storage the output has it already, and nothing travels.
absl::Status ElasticSession::FetchKeptCheckpoint() {
  const v1::KeptCheckpoint& kept = order_.command.assignment().checkpoint();
  const bool always = order_.command.assignment().asks_for_checkpoint();
  if ((kept.artifact().empty() && !always) || settings_.output.empty()) return absl::OkStatus();
  const std::map<int64_t, std::string> here = ListCheckpoints(settings_.output);
  if (!always && !here.empty() &&
      (settings_.job_number != kept.job_number() || here.rbegin()->first > kept.step() ||
       (here.rbegin()->first == kept.step() && HasAllFiles(settings_.output, kept.step()))))
    return absl::OkStatus();
  DDP_ASSIGN_OR_RETURN(std::string folder, link_.FetchCheckpoint());
  if (folder.empty()) return absl::OkStatus();
  if (settings_.job_number > 1) absl::StrAppend(&folder, "/", FolderOfJob(settings_.job_number));
  if (ListCheckpoints(folder).empty()) return absl::OkStatus();
  DDP_ASSIGN_OR_RETURN(const std::shared_ptr<OutputFolder> output, ClaimOutput());
  return CopyCheckpoints(folder, *output);
}

absl::Status ElasticSession::CheckNothingIsLost(int64_t restored_step) {
  const v1::KeptCheckpoint& kept = order_.command.assignment().checkpoint();
  if (!kept.required() || settings_.job_number != 1 ||
      restored_step >= (kept.job_number() > 1 ? 1 : kept.step()))
    return absl::OkStatus();
  v1::TrainerEvent event;
  event.set_lacks_checkpoint(true);
  Report(std::move(event));
  return PeerLost(absl::StrCat("it lacks the checkpoint of step ", kept.step()));
}

void ElasticSession::ReportCheckpoint(int64_t step, int64_t best_step) {
  v1::TrainerEvent event;
  event.mutable_checkpoint()->set_best_step(best_step);
  event.mutable_checkpoint()->set_output(settings_.output);
  event.mutable_checkpoint()->set_step(step);
  event.mutable_checkpoint()->set_job_number(settings_.job_number);
  link_.Report(event);
}

absl::StatusOr<std::shared_ptr<OutputFolder>> ElasticSession::ClaimOutput() {
  absl::StatusOr<std::shared_ptr<OutputFolder>> folder =
      OutputFolder::Claim(settings_.output, settings_.run_id, generation_, settings_.resume);
  if (IsPeerLost(folder.status())) {
    v1::TrainerEvent event;
    event.set_outdated_by(OutputFolder::LatestGeneration(settings_.output, settings_.run_id));
    Report(std::move(event));
  } else if (folder.ok() && !settings_.owner.empty()) {
    (*folder)->Write(kOwnerFile, settings_.owner).IgnoreError();
  }
  return folder;
}

// A rank that has read no file is left without a state, and is then given its part.
absl::Status ElasticSession::RestoreShards(TrainState& state, const SavedState& manifest) {
  DDP_ASSIGN_OR_RETURN(StateShard shard,
                       ReadShardFiles(*group_, settings_.output, manifest.header));
  if (shard.empty()) return absl::OkStatus();
  if (const absl::Status taken = state.Restart(&manifest); !taken.ok()) {
    return BadInput("cannot resume from ", settings_.output, "/",
                    CheckpointName(manifest.header.steps()), ": ", taken.message());
  }
  return state.Adopt({.shard = std::move(shard)});
}

// A rank keeps its old state until it has all of the new one, in case this is cut short.
absl::Status ElasticSession::HandOver(const RecoveryPlan& plan, TrainState& state,
                                      const ShardMap& needs) {
  TrainState::Delivery delivery;
  if (plan.version && !needs.empty()) {
    ShardMap lacking = needs;
    for (size_t rank = 0; rank < needs.size(); ++rank) {
      if (Without(needs[rank], plan.shards[rank]).empty()) lacking[rank].clear();
    }
    delivery.shard = StateShard(lacking[rank_]);
    DDP_RETURN_IF_ERROR(Redistribute(*group_, plan.shards, lacking,
                                     std::bind_front(&TrainState::ReadShard, &state),
                                     [&](Range range) { return delivery.shard.At(range); }));
  }
  if (plan.version) {
    delivery.version = *plan.version;
    DDP_RETURN_IF_ERROR(SendReplicated(plan, state, delivery));
    DDP_RETURN_IF_ERROR(state.Adopt(std::move(delivery)));
  }
  members_.clear();
  std::ranges::merge(plan.holders, plan.receivers, std::back_inserter(members_));
  return absl::OkStatus();
}

absl::Status ElasticSession::SendReplicated(const RecoveryPlan& plan, TrainState& state,
                                            TrainState::Delivery& delivery) {
  std::vector<int> ranks = {plan.source()};
  ranks.insert(ranks.end(), plan.receivers.begin(), plan.receivers.end());
  if (ranks.size() == 1 || std::ranges::count(ranks, rank_) == 0) return absl::OkStatus();
  v1::StateTransfer transfer;
  if (rank_ != plan.source()) {
    DDP_ASSIGN_OR_RETURN(transfer, BroadcastMessage(*group_, ranks, transfer));
    const auto bytes = std::make_shared<std::string>(transfer.bytes(), '\0');
    const PeerBuffer receive = {plan.source(), std::as_writable_bytes(std::span(*bytes))};
    DDP_RETURN_IF_ERROR(group_->Exchange({}, {&receive, 1}));
    delivery.replicated = {transfer.header(), {*bytes}, bytes};
    if (transfer.has_last_commit()) delivery.last_commit = transfer.last_commit();
    return absl::OkStatus();
  }
  DDP_ASSIGN_OR_RETURN(const SavedState saved, state.SaveReplicated());
  *transfer.mutable_header() = saved.header;
  if (const v1::StateOffer own = state.Offer(); own.has_last_commit())
    *transfer.mutable_last_commit() = own.last_commit();
  std::vector<PeerBuffer> sends;
  for (const absl::string_view part : saved.values) {
    transfer.set_bytes(transfer.bytes() + std::ssize(part));
    const std::span only_read(const_cast<char*>(part.data()), part.size());
    for (const int peer : plan.receivers)
      sends.push_back({peer, std::as_writable_bytes(only_read)});
  }
  DDP_RETURN_IF_ERROR(BroadcastMessage(*group_, ranks, transfer).status());
  return group_->Exchange(sends, {});
}

void ElasticSession::Stall(const absl::Status& peer_lost) {
  group_ = nullptr;
  v1::TrainerEvent event;
  event.set_stalled(Printable(peer_lost.message()));
  if (const std::optional<int> peer = CutPeerOf(peer_lost)) event.set_cut_from(*peer);
  Report(std::move(event));
}

void ElasticSession::GoOnAlone(int64_t generation) {
  if (generation > 0) generation_ = generation;
  members_ = {rank_};
}

bool ElasticSession::RefusesToLeave(const absl::Status& saved) {
  if (saved.ok()) return false;
  if (order_.command.stop().may_refuse()) {
    link_.Refuse(std::string(saved.message()));
    return true;
  }
  recorder_->Warn(
      absl::StrCat("no checkpoint on leaving, so the latest steps are lost: ", saved.message()));
  return false;
}

absl::StatusOr<bool> ElasticSession::SettleNotice() {
  v1::ShardReport own;
  own.set_problem(settings_.output.empty() ? "the job has no output"
                                           : std::string(checkpoints_->Outcome().message()));
  DDP_ASSIGN_OR_RETURN(const std::vector<v1::ShardReport> reports, AllGather(own));
  const std::optional<v1::Stop> notice = link_.Notice();
  if (!notice) return false;
  if (reports[0].problem().empty() || !notice->may_refuse()) return true;
  link_.Refuse(reports[0].problem());
  return false;
}

absl::Status ElasticSession::FollowLead() {
  if (!leads()) return Resign(), absl::OkStatus();
  if (led_generation_ == generation_) return absl::OkStatus();
  checkpoints_->AwaitIdle();  // The new claim would fence it off.
  Resign();
  if (!settings_.output.empty()) {
    DDP_ASSIGN_OR_RETURN(output_, ClaimOutput());
  }
  recorder_->Lead(generation_, output_);
  led_generation_ = generation_;
  only_mirrors_ = false;
  return absl::OkStatus();
}

void ElasticSession::Resign() {
  if (!std::exchange(led_generation_, std::nullopt)) return;
  recorder_->Flush();
  recorder_->Resign();
  output_ = nullptr;
}

void ElasticSession::SaveCheckpoint(SavedState state, CheckpointRanking ranking) {
  if (writes_checkpoints())
    checkpoints_->Save(output_ != nullptr ? output_ : mirror_, std::move(state),
                       std::move(ranking));
}

absl::Status ElasticSession::MirrorCheckpoints() {
  checkpoints_->AwaitIdle();  // The new claim would fence it off.
  DDP_ASSIGN_OR_RETURN(mirror_, ClaimOutput());
  mirrored_generation_ = generation_;
  only_mirrors_ = true;
  return absl::OkStatus();
}

void ElasticSession::Report(v1::TrainerEvent event) {
  event.set_generation(generation_);
  link_.Report(event);
}

}  // namespace ddp::runtime
