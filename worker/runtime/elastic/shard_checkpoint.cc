#include "worker/runtime/elastic/shard_checkpoint.h"

#include <filesystem>

#include "common/base/digest.h"
#include "common/os/pages.h"
#include "worker/runtime/comm/whereabouts.h"

namespace ddp::runtime {
namespace {

// Its name is new, so a writer of an old generation cannot replace a file that a manifest lists.
absl::StatusOr<v1::ShardFile> WriteShardFile(const std::string& folder, const StateShard& shard) {
  v1::ShardFile file;
  file.set_name(absl::StrCat(absl::Hex(RandomBits(), absl::kZeroPad16), ".shard"));
  std::vector<absl::string_view> pieces;
  Digest digest;
  for (const Range range : shard.ranges()) {
    file.add_bounds(range.first);
    file.add_bounds(range.end);
    digest.Continue(
        pieces.emplace_back(reinterpret_cast<const char*>(shard.At(range).data()), range.size()));
  }
  file.set_digest(digest.Hex());
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::string path = absl::StrCat(folder, "/", file.name());
  DDP_RETURN_IF_ERROR(WriteFileAtomically(path, path + ".draft", pieces));
  return file;
}

}  // namespace

absl::StatusOr<bool> ShardCheckpointWriter::IsPossible() {
  DDP_ASSIGN_OR_RETURN(const std::string problem, sites_.Survey());
  return problem.empty();
}

absl::Status ShardCheckpointWriter::Begin(StateShard own, SavedState manifest,
                                          CheckpointRanking ranking) {
  DDP_RETURN_IF_ERROR(Commit());
  generation_ = session_.generation();
  manifest_ = std::move(manifest);
  ranking_ = std::move(ranking);
  file_ = std::async(
      std::launch::async, WriteShardFile,
      absl::StrCat(session_.settings().output, "/", ShardsName(manifest_.header.steps())),
      std::move(own));
  return absl::OkStatus();
}

bool ShardCheckpointWriter::is_writing() const {
  return is_pending() && file_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

absl::Status ShardCheckpointWriter::Commit() {
  if (!is_pending()) return absl::OkStatus();
  const Doing doing("writing its shard", -1, Doing::kLongWork);
  const absl::StatusOr<v1::ShardFile> file = file_.get();
  v1::ShardReport own;
  own.set_problem(std::string(file.status().message()));
  if (file.ok()) *own.mutable_file() = *file;
  DDP_ASSIGN_OR_RETURN(const auto reports, session_.AllGather(own));
  SavedState manifest = std::exchange(manifest_, {});
  manifest.header.set_is_manifest(true);
  std::string problem;
  for (const v1::ShardReport& report : reports) {
    if (problem.empty()) problem = report.problem();
    if (report.file().bounds_size() > 0) *manifest.header.add_shards() = report.file();
  }
  const int64_t step = manifest.header.steps();
  if (problem.empty()) {
    DDP_ASSIGN_OR_RETURN(problem, sites_.CopyShards(step, own.file().name()));
  }
  if (problem.empty()) {
    session_.SaveCheckpoint(std::move(manifest), std::move(ranking_));
    return absl::OkStatus();
  }
  std::error_code ignored;
  const std::string folder = absl::StrCat(session_.settings().output, "/", ShardsName(step), "/");
  for (const v1::ShardFile& written : manifest.header.shards())
    std::filesystem::remove(folder + written.name(), ignored);
  session_.checkpoints().NoteFailure(step, problem, session_.leads());
  return absl::OkStatus();
}

absl::StatusOr<StateShard> ReadShardFiles(ProcessGroup& group, const std::string& output,
                                          const v1::CheckpointHeader& manifest) {
  const std::string folder = absl::StrCat(output, "/", ShardsName(manifest.steps()));
  std::set<int> missing;
  for (int number = 0; number < manifest.shards_size(); ++number) missing.insert(number);
  std::map<int, Pages> contents;
  std::vector<Range> ranges;
  // Each file goes round the ranks until one has it.
  for (int turn = 0; turn < group.size() && !missing.empty(); ++turn) {
    v1::ShardReport own;
    for (const int number : missing) {
      if ((number + turn) % group.size() != group.rank()) continue;
      if (const std::optional<Pages> content = MapShardIfSound(folder, manifest.shards(number))) {
        own.add_read(number);
        contents[number] = *content;
        std::ranges::copy(RangesOf(manifest.shards(number)), std::back_inserter(ranges));
      }
    }
    DDP_ASSIGN_OR_RETURN(const auto reports, AllGatherMessages(group, group.AllRanks(), own));
    for (const v1::ShardReport& report : reports) {
      for (const int number : report.read()) missing.erase(number);
    }
  }
  if (!missing.empty()) {
    return absl::DataLossError(absl::StrCat("no worker has a sound copy of ", folder, "/",
                                            manifest.shards(*missing.begin()).name()));
  }
  StateShard shard(Merged(ranges));
  for (const auto& [number, content] : contents) {
    const std::byte* next = content.bytes().data();
    for (const Range range : RangesOf(manifest.shards(number)))
      next = std::ranges::copy_n(next, range.size(), shard.At(range).begin()).in;
  }
  return shard;
}

}  // namespace ddp::runtime
