#include "worker/runtime/elastic/output_sites.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "common/base/digest.h"
#include "common/os/pages.h"

namespace ddp::runtime {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kCopyChunkBytes = 1 << 22;

// Takes all of the bytes even if the disk fails, or the sender would wait for ever.
absl::Status ReceiveFile(ProcessGroup& group, int sender, const fs::path& path, int64_t size,
                         absl::Status& stored) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file.valid()) stored.Update(SystemError("cannot write " + path.string()));
  for (std::string chunk; size > 0; size -= std::ssize(chunk)) {
    chunk.resize(std::min(size, kCopyChunkBytes));
    const PeerBuffer receive = {sender, std::as_writable_bytes(std::span(chunk))};
    DDP_RETURN_IF_ERROR(group.Exchange({}, {&receive, 1}));
    if (stored.ok()) stored = WriteAll(file.get(), path.string(), chunk);
  }
  const UniqueFd folder(open(path.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  if (stored.ok() && (fsync(file.get()) != 0 || fsync(folder.get()) != 0))
    stored = SystemError("cannot write " + path.string());
  return absl::OkStatus();
}

}  // namespace

int OutputSites::place() const {
  const std::vector<int>& members = session_.members();
  return static_cast<int>(std::ranges::find(members, session_.rank()) - members.begin());
}

absl::StatusOr<std::string> OutputSites::FirstProblem(const absl::Status& own) {
  if (IsPeerLost(own)) return own;
  v1::ShardReport report;
  report.set_problem(std::string(own.message()));
  DDP_ASSIGN_OR_RETURN(const auto reports, session_.AllGather(report));
  for (const v1::ShardReport& theirs : reports) {
    if (!theirs.problem().empty()) return theirs.problem();
  }
  return "";
}

absl::StatusOr<std::string> OutputSites::Survey() {
  auto now =
      std::tuple(session_.settings().output, session_.generation(), session_.members().size());
  if (now != surveyed_) {
    DDP_ASSIGN_OR_RETURN(problem_, Find());
    surveyed_ = std::move(now);
  }
  return problem_;
}

absl::StatusOr<std::string> OutputSites::Find() {
  const fs::path output = session_.settings().output;
  std::error_code error;
  fs::create_directories(output, error);
  const absl::StatusOr<ScratchFolder> probe = ScratchFolder::Create(output / ".site-");
  v1::ShardReport own;
  if (probe.ok()) own.mutable_file()->set_name(fs::path(probe->path()).filename());
  DDP_ASSIGN_OR_RETURN(auto reports, session_.AllGather(own));
  const auto is_here = [&](const v1::ShardReport& theirs) {
    return theirs.has_file() && fs::exists(output / theirs.file().name(), error);
  };
  own.set_site(static_cast<int>(std::ranges::find_if(reports, is_here) - reports.begin()));
  DDP_ASSIGN_OR_RETURN(reports, session_.AllGather(own));
  sites_.clear();
  for (const v1::ShardReport& theirs : reports) sites_.push_back(theirs.site());
  const bool mirrors = place() > 0 && own.site() == place();
  return FirstProblem(mirrors ? session_.MirrorCheckpoints() : probe.status());
}

absl::StatusOr<std::string> OutputSites::CopyShards(int64_t step, const std::string& own_file) {
  DDP_ASSIGN_OR_RETURN(std::string problem, Survey());
  const auto second_site = std::ranges::find_if(sites_, [](int site) { return site > 0; });
  if (!problem.empty() || second_site == sites_.end()) return problem;

  const fs::path folder = fs::path(session_.settings().output) / ShardsName(step);
  const absl::StatusOr<Pages> content = Pages::MapFile(folder / own_file);
  v1::ShardReport own;
  own.mutable_file()->set_name(own_file);
  own.set_bytes(content.ok() ? std::ssize(content->bytes()) : 0);
  DDP_ASSIGN_OR_RETURN(const auto reports, session_.AllGather(own));
  absl::Status stored = content.status();
  const std::vector<int>& ranks = session_.members();
  for (int source = 0; source < std::ssize(ranks); ++source) {
    const int keeper = sites_[source] > 0 ? 0 : *second_site;
    const v1::ShardReport& report = reports[source];
    if (place() == source && report.bytes() > 0) {
      const PeerBuffer send = {ranks[keeper], content->bytes()};
      DDP_RETURN_IF_ERROR(session_.group().Exchange({&send, 1}, {}));
    } else if (place() == keeper) {
      const fs::path path = folder / fs::path(report.file().name()).filename();
      DDP_RETURN_IF_ERROR(
          ReceiveFile(session_.group(), ranks[source], path, report.bytes(), stored));
    }
  }
  return FirstProblem(stored);
}

}  // namespace ddp::runtime
