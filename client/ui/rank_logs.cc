#include "client/ui/rank_logs.h"

#include <fcntl.h>

#include <filesystem>
#include <iostream>

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "common/base/text.h"

namespace ddp {
namespace {

absl::StatusOr<std::map<int, int>> ParseStreams(absl::string_view flag, const std::string& text) {
  std::map<int, int> streams;
  for (const absl::string_view entry : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    const std::vector<absl::string_view> parts = absl::StrSplit(entry, ':');
    int rank = -1;
    int choice = 0;
    if (parts.size() > 2 || (parts.size() == 2 && !absl::SimpleAtoi(parts[0], &rank)) ||
        !absl::SimpleAtoi(parts.back(), &choice) || choice < 0 || choice > 3) {
      return BadInput(flag, " is ", Quoted(text),
                      ". Give 1 for standard output, 2 for standard error or 3 for both; or such a "
                      "number for each rank, as in 0:1,1:3.");
    }
    if (choice > 0) streams[rank] = choice;
  }
  return streams;
}

}  // namespace

absl::StatusOr<RankLogs> RankLogs::Open(const LogOptions& options) {
  RankLogs logs;
  DDP_ASSIGN_OR_RETURN(logs.redirects_, ParseStreams("--redirects", options.redirects));
  DDP_ASSIGN_OR_RETURN(logs.tee_, ParseStreams("--tee", options.tee));
  for (const absl::string_view word : absl::StrSplit(options.shown_ranks, ',', absl::SkipEmpty())) {
    int rank = 0;
    if (!absl::SimpleAtoi(word, &rank))
      return BadInput("--local-ranks-filter is ", Quoted(options.shown_ranks),
                      ". Give ranks, as in 0,1.");
    logs.shown_.insert(rank);
  }
  if (logs.redirects_.empty() && logs.tee_.empty()) return logs;
  std::error_code ignored;
  const std::filesystem::path parent = options.folder.empty()
                                           ? std::filesystem::temp_directory_path(ignored).string()
                                           : options.folder;
  std::filesystem::create_directories(parent, ignored);
  logs.folder_ = parent / "ddpctl_XXXXXX";
  if (mkdtemp(logs.folder_.data()) == nullptr)
    return SystemError("--log-dir: cannot write to " + parent.string());
  std::cerr << "note: the ranks' logs go to " << Printable(logs.folder_) << '\n';
  return logs;
}

bool RankLogs::Take(const v1::LogLine& line) {
  if (!line.has_rank()) return attempt_ += line.text().starts_with("generation ") ? 1 : 0, true;
  const auto takes = [&](const Streams& streams) {
    const auto found = streams.find(streams.contains(line.rank()) ? line.rank() : -1);
    return found != streams.end() && (found->second & (line.standard_error() ? 2 : 1)) != 0;
  };
  bool is_stored = false;
  if (takes(redirects_) || takes(tee_)) {
    const std::string folder =
        absl::StrCat(folder_, "/attempt_", std::max(attempt_, 0), "/", line.rank());
    const std::string path = folder + (line.standard_error() ? "/stderr.log" : "/stdout.log");
    if (!files_.contains(path)) {
      std::error_code ignored;
      std::filesystem::create_directories(folder, ignored);
      files_[path] = UniqueFd(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
    }
    is_stored = WriteAll(files_[path].get(), path, line.text() + "\n").ok();
  }
  return (!is_stored || takes(tee_)) && (shown_.empty() || shown_.contains(line.rank()));
}

}  // namespace ddp
