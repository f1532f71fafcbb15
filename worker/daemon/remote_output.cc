#include "worker/daemon/remote_output.h"

#include <filesystem>
#include <set>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>
#include <google/protobuf/util/json_util.h>

#include "common/base/text.h"
#include "common/job/json.h"
#include "common/storage/stager.h"
#include "worker/runtime/checkpoint/checkpoint_file.h"

namespace ddp {
namespace {

using Index = v1::OutputIndex;

constexpr char kIndexName[] = ".ddpctl.json";
constexpr int kIndexFormat = 1;
constexpr double kSecondsToNoticeDelay = 3;

std::string PrefixOfJob(int number) { return number > 1 ? FolderOfJob(number) + "/" : ""; }

// The job's number and the step, if that name in an output belongs to a checkpoint.
std::optional<std::pair<int, int64_t>> PlaceOf(absl::string_view name) {
  int number = 1;
  int64_t step = 0;
  if (absl::ConsumePrefix(&name, "job-")) {
    if (!absl::SimpleAtoi(name.substr(0, name.find('/')), &number)) return std::nullopt;
    name = absl::ClippedSubstr(name, name.find('/') + 1);
  }
  if (!absl::ConsumePrefix(&name, "checkpoints/step-") ||
      !absl::SimpleAtoi(name.substr(0, name.find('.')), &step))
    return std::nullopt;
  return std::pair(number, step);
}

std::pair<int, int64_t> PlaceOf(const Index::Checkpoint& checkpoint) {
  return {checkpoint.job_number(), checkpoint.step()};
}

bool Lists(const Index& index, const v1::CheckpointPlace& place) {
  return std::ranges::any_of(index.checkpoints(), [&](const Index::Checkpoint& each) {
    return PlaceOf(each) == std::pair(place.job_number(), place.step());
  });
}

void Add(Index::Checkpoint& checkpoint, const std::string& name, const StoredObject& stored) {
  Index::Object& object = *checkpoint.add_objects();
  object.set_name(name);
  object.set_bytes(stored.bytes);
  object.set_etag(stored.etag);
}

// The latest `keep` stay, and the best. One from beyond the newest step will be reached again.
void Retain(Index& index, const v1::CheckpointPlace& newest, int keep) {
  auto& all = *index.mutable_checkpoints();
  std::sort(all.begin(), all.end(),
            [](const auto& a, const auto& b) { return PlaceOf(a) < PlaceOf(b); });
  for (int at = all.size(); at-- > 0;) {
    if (all[at].job_number() != newest.job_number() || all[at].step() > newest.step()) continue;
    if (keep-- <= 0 && all[at].step() != newest.best_step()) all.DeleteSubrange(at, 1);
  }
}

}  // namespace

RemoteOutput::RemoteOutput(const ObjectStore& store, ObjectPath path, const v1::Prepare& job,
                           Report report)
    : store_(store),
      path_(std::move(path)),
      job_(job),
      report_(std::move(report)),
      thread_(std::bind_front(&RemoteOutput::Serve, this)) {}

void RemoteOutput::Say(const std::string& text) const {
  v1::TrainerEvent event;
  event.set_log("warning: " + Printable(text));
  event.set_standard_error(true);
  report_(event);
}

// With its ETag, which is empty if there is none yet.
absl::StatusOr<std::pair<Index, std::string>> RemoteOutput::ReadIndex(
    const Patience& patience) const {
  absl::StatusOr<S3Response> answer = store_.Get(path_ / kIndexName, patience);
  Index index;
  if (absl::IsNotFound(answer.status())) return std::pair(index, "");
  DDP_RETURN_IF_ERROR(answer.status());
  google::protobuf::util::JsonParseOptions lenient;
  lenient.ignore_unknown_fields = true;
  if (!google::protobuf::util::JsonStringToMessage(answer->body, &index, lenient).ok() ||
      index.format_version() < 1)
    return BadInput((path_ / kIndexName).ToString(),
                    " is damaged. Remove it, and the checkpoints will be found by their names.");
  if (index.format_version() > kIndexFormat)
    return BadInput((path_ / kIndexName).ToString(), " has format ", index.format_version(),
                    ", from a later ddpctl. Upgrade this one.");
  return std::pair(index, answer->headers["etag"]);
}

// A put whose answer was lost comes back as a conflict, so `change` must bear being made twice.
absl::StatusOr<Index> RemoteOutput::ChangeIndex(const std::function<absl::Status(Index&)>& change,
                                                const Patience& patience) const {
  constexpr int kMaxConflicts = 50;
  for (int conflicts = 0;; ++conflicts) {
    DDP_ASSIGN_OR_RETURN(auto found, ReadIndex(patience));
    auto& [index, etag] = found;
    const std::string before = ToJson(index, JsonStyle::kIndented);
    index.set_format_version(kIndexFormat);
    DDP_RETURN_IF_ERROR(change(index));
    const std::string after = ToJson(index, JsonStyle::kIndented);
    const absl::Status put = after == before
                                 ? absl::OkStatus()
                                 : store_.PutIf(path_ / kIndexName, after + "\n", etag, patience);
    if (put.ok()) return index;
    if (!absl::IsAborted(put) || conflicts == kMaxConflicts) return put;
  }
}

absl::Status RemoteOutput::Claim(const Patience& patience) const {
  const auto claim = [&](Index& index) {
    return index.run_id() == job_.run_id() ? absl::OkStatus() : TakeOver(index, patience);
  };
  const absl::Status claimed = Within("output", ChangeIndex(claim, patience).status());
  return absl::IsUnavailable(claimed)
             ? BadInput(claimed.message(), ". Check AWS_ENDPOINT_URL, and that the store is up.")
             : claimed;
}

absl::Status RemoteOutput::TakeOver(Index& index, const Patience& patience) const {
  const bool is_unindexed = index.run_id().empty();
  if (job_.is_under_way() && !is_unindexed)
    return BadInput("another run has taken ", path_.ToString(), " over.");
  bool is_occupied = index.has_trained() || !index.checkpoints().empty();
  if (is_occupied && !index.owner().empty() && index.owner() != job_.owner() && !job_.by_admin())
    return BadInput(path_.ToString(),
                    " holds another user's job. Choose another. To start from their weights, give "
                    "those as init.");
  // A folder that was copied here has no index.
  DDP_ASSIGN_OR_RETURN(const std::vector<StoredObject> objects,
                       store_.List({path_.bucket, path_.Prefix()}, patience));
  for (const StoredObject& object : objects) {
    const std::string name = object.key.substr(path_.Prefix().size());
    const std::optional<std::pair<int, int64_t>> place = PlaceOf(name);
    is_occupied |= place || name == runtime::kResultFile || name == runtime::kWeightsFile ||
                   name == runtime::kModelFile;
    if (!place || !is_unindexed || name.ends_with('/')) continue;
    if (name.ends_with(".ckpt")) {
      index.add_checkpoints()->set_job_number(place->first);
      index.mutable_checkpoints()->rbegin()->set_step(place->second);
    }
    if (!index.checkpoints().empty() && PlaceOf(*index.checkpoints().rbegin()) == place)
      Add(*index.mutable_checkpoints()->rbegin(), name, object);
  }
  if (is_occupied && !job_.spec().resume() && !job_.is_under_way())
    return BadInput(path_.ToString(),
                    " already holds another run. Choose another with --set output=s3://..., or "
                    "continue that run with --resume.");
  index.set_run_id(job_.run_id());
  index.set_owner(job_.owner());
  index.clear_generation();
  index.clear_has_trained();
  return absl::OkStatus();
}

absl::StatusOr<Index> RemoteOutput::ChangeAsLeader(int64_t generation,
                                                   const std::function<void(Index&)>& change,
                                                   const Patience& patience) const {
  return ChangeIndex(
      [&](Index& index) {
        v1::TrainerEvent event;
        event.set_generation(generation);
        if (index.run_id().empty()) index.set_run_id(job_.run_id());  // Someone has removed it.
        if (index.run_id() != job_.run_id()) {
          event.mutable_exit()->set_error(
              absl::StrCat("output: another run has taken ", path_.ToString(), " over."));
          report_(event);
          return BadInput(event.exit().error());
        }
        if (index.generation() > generation) {
          event.set_outdated_by(index.generation());
          report_(event);
          return absl::CancelledError("a later generation has the output");
        }
        if (!index.has_trained())
          DDP_RETURN_IF_ERROR(store_.Delete(path_ / runtime::kResultFile, patience));
        index.set_has_trained(true);
        index.set_generation(generation);
        change(index);
        return absl::OkStatus();
      },
      patience);
}

absl::Status RemoteOutput::Fetch(const std::string& folder, const Patience& patience) const {
  DDP_ASSIGN_OR_RETURN(const auto found, ReadIndex(patience));
  std::vector<Index::Checkpoint> all(found.first.checkpoints().begin(),
                                     found.first.checkpoints().end());
  std::ranges::sort(all, std::greater<>(),
                    [](const Index::Checkpoint& each) { return PlaceOf(each); });
  std::set<int> served;
  std::set<std::pair<int, int64_t>> damaged;
  for (const Index::Checkpoint& checkpoint : all) {
    if (served.contains(checkpoint.job_number()) || checkpoint.objects().empty()) continue;
    std::vector<StoredObject> objects;
    for (const Index::Object& object : checkpoint.objects())
      objects.push_back({path_.Prefix() + object.name(), object.bytes(), object.etag()});
    const std::string manifest = absl::StrCat(folder, "/", PrefixOfJob(checkpoint.job_number()),
                                              CheckpointName(checkpoint.step()));
    std::error_code ignored;
    std::filesystem::remove(manifest, ignored);  // The coordinator's copy may list other shards.
    absl::Status fetched = DownloadObjects(
        store_, path_.bucket, objects, path_.Prefix().size(), folder, [](int64_t) {}, patience);
    if (fetched.ok()) fetched = runtime::ReadCheckpointFile(manifest).status();
    if (!absl::IsNotFound(fetched) && !absl::IsAborted(fetched) && !absl::IsDataLoss(fetched)) {
      DDP_RETURN_IF_ERROR(fetched);
      served.insert(checkpoint.job_number());
      continue;
    }
    std::filesystem::remove(manifest, ignored);
    damaged.insert(PlaceOf(checkpoint));
    Say(absl::StrCat("the checkpoint of step ", checkpoint.step(),
                     " is damaged and was skipped: ", fetched.message()));
  }
  if (damaged.empty()) return absl::OkStatus();
  // Or they would never be written again.
  return ChangeIndex(
             [&](Index& index) {
               auto& listed = *index.mutable_checkpoints();
               listed.erase(std::remove_if(
                                listed.begin(), listed.end(),
                                [&](const auto& each) { return damaged.contains(PlaceOf(each)); }),
                            listed.end());
               return absl::OkStatus();
             },
             patience)
      .status();
}

void RemoteOutput::Lead(int64_t generation) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(led_generation_, generation) != generation) waiting_.push_back({generation});
  changed_.notify_all();
}

void RemoteOutput::Upload(int64_t generation, const v1::CheckpointPlace& place,
                          std::vector<ArtifactFile> files) {
  const std::lock_guard lock(mutex_);
  std::erase_if(waiting_, [&](const Task& task) {
    return task.files.empty() || (task.place.job_number() == place.job_number() &&
                                  task.place.step() != place.best_step());
  });
  waiting_.push_back({generation, place, std::move(files)});
  changed_.notify_all();
}

bool RemoteOutput::Flush(const std::function<bool()>& goes_on) {
  for (std::unique_lock lock(mutex_); !changed_.wait_for(
           lock, std::chrono::milliseconds(100), [this] { return waiting_.empty() && !working_; });
       lock.lock()) {
    lock.unlock();
    if (!goes_on()) return false;
  }
  const std::lock_guard lock(mutex_);
  return is_stored_;
}

void RemoteOutput::Serve(const std::stop_token& closing) {
  std::atomic<bool> warned = false;
  const Patience patience = {
      closing, [&](const absl::Status& status, double seconds) {
        if (seconds > kSecondsToNoticeDelay && !warned.exchange(true))
          Say(absl::StrCat("checkpoints are delayed, and training goes on: ", status.message()));
        return true;
      }};
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, closing, [this] { return !waiting_.empty(); }) &&
         !closing.stop_requested()) {
    Task task = std::move(waiting_.front());
    waiting_.pop_front();
    working_ = true;
    lock.unlock();
    const absl::Status stored = Store(task, patience);
    if (!stored.ok() && !absl::IsCancelled(stored))
      Say(absl::StrCat("no checkpoint of step ", task.place.step(),
                       " in the store: ", stored.message()));
    if (stored.ok() && warned.exchange(false)) Say(path_.ToString() + " answers again");
    lock.lock();
    if (!task.files.empty()) is_stored_ = stored.ok();
    working_ = false;
    changed_.notify_all();
  }
}

absl::Status RemoteOutput::Store(const Task& task, const Patience& patience) const {
  DDP_ASSIGN_OR_RETURN(Index index, ChangeAsLeader(
                                        task.generation, [](Index&) {}, patience));
  if (task.files.empty() || Lists(index, task.place)) return absl::OkStatus();
  Index::Checkpoint checkpoint;
  checkpoint.set_job_number(task.place.job_number());
  checkpoint.set_step(task.place.step());
  // The manifest is the first file, and goes last: whoever copies the objects finds its shards.
  for (auto file = task.files.rbegin(); file != task.files.rend(); ++file) {
    if (&*file == task.files.data() && task.files.size() > 1)
      DDP_RETURN_IF_ERROR(ChangeAsLeader(
                              task.generation, [](Index&) {}, patience)
                              .status());
    DDP_ASSIGN_OR_RETURN(const StoredObject stored,
                         store_.Put(path_ / file->name, file->file, patience));
    if (PlaceOf(file->name)) Add(checkpoint, file->name, stored);
  }
  std::reverse(checkpoint.mutable_objects()->pointer_begin(),
               checkpoint.mutable_objects()->pointer_end());
  const auto commit = [&](Index& latest) {
    if (!Lists(latest, task.place)) *latest.add_checkpoints() = checkpoint;
    Retain(latest, task.place, job_.spec().checkpoint().keep());
  };
  DDP_ASSIGN_OR_RETURN(index, ChangeAsLeader(task.generation, commit, patience));
  Prune(index, task.place, patience).IgnoreError();  // The next checkpoint tries again.
  return absl::OkStatus();
}

// Also what an upload that broke off has left.
absl::Status RemoteOutput::Prune(const Index& index, const v1::CheckpointPlace& newest,
                                 const Patience& patience) const {
  std::set<std::string> listed;
  for (const Index::Checkpoint& checkpoint : index.checkpoints()) {
    for (const Index::Object& object : checkpoint.objects()) listed.insert(object.name());
  }
  DDP_ASSIGN_OR_RETURN(
      const std::vector<StoredObject> objects,
      store_.List(path_ / (PrefixOfJob(newest.job_number()) + "checkpoints/"), patience));
  for (const StoredObject& object : objects) {
    const std::string name = object.key.substr(path_.Prefix().size());
    const std::optional<std::pair<int, int64_t>> place = PlaceOf(name);
    if (place && place->second <= newest.step() && !listed.contains(name))
      DDP_RETURN_IF_ERROR(store_.Delete({path_.bucket, object.key}, patience));
  }
  return absl::OkStatus();
}

absl::Status RemoteOutput::PutResults(int64_t generation, std::vector<ArtifactFile> files,
                                      const Patience& patience) const {
  std::stable_partition(files.begin(), files.end(), [](const ArtifactFile& file) {
    return !file.name.ends_with(runtime::kResultFile);
  });
  for (const ArtifactFile& file : files) {
    if (&file == files.data() || file.name.ends_with(runtime::kResultFile))
      DDP_RETURN_IF_ERROR(ChangeAsLeader(
                              generation, [](Index&) {}, patience)
                              .status());
    DDP_RETURN_IF_ERROR(store_.Put(path_ / file.name, file.file, patience).status());
  }
  return absl::OkStatus();
}

}  // namespace ddp
