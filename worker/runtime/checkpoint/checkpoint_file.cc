#include "worker/runtime/checkpoint/checkpoint_file.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include "common/base/digest.h"

namespace ddp::runtime {
namespace {

constexpr char kMagic[] = "DDPCKPT\n";
constexpr uint32_t kWholeFormat = 1;
constexpr uint32_t kManifestFormat = 2;
constexpr size_t kChecksumBytes = 32;

struct Preamble {
  uint32_t version = 0;
  uint32_t header_size = 0;
};

absl::Status CheckSameMath(Math now, const RateChanges& rates, const v1::CheckpointHeader& header) {
  std::vector<std::string> changes;
  bool only_rates = true;
  for (const auto& setting : header.math()) {
    const bool is_rate = rates.keys.contains(setting.key());
    if (now[setting.key()] == setting.value() || (is_rate && rates.allowed)) continue;
    only_rates &= is_rate;
    changes.push_back(absl::StrCat(setting.key(), " was ", setting.value(), " and is now ",
                                   now[setting.key()].empty() ? "absent" : now[setting.key()]));
  }
  if (changes.empty()) return absl::OkStatus();
  constexpr size_t kMaxShown = 12;
  changes.resize(std::min(changes.size(), kMaxShown));
  return BadInput(
      "the job has changed: ", absl::StrJoin(changes, "; "),
      only_rates
          ? ". That changes the learning rates; a cosine or linear schedule ends with the job "
            "unless schedule.steps is set. Add --reschedule to follow the new rates from here on."
          : ". Undo that, or start afresh in another output.");
}

// Leaves the values in `bytes`. DataLoss means that an older checkpoint should be tried.
absl::Status Unwrap(absl::string_view& bytes, v1::CheckpointHeader& header) {
  const size_t length = bytes.size() - std::min(bytes.size(), kChecksumBytes);
  if (Digest().Continue(bytes.substr(0, length)).Hex() != bytes.substr(length))
    return absl::DataLossError("its checksum is wrong");
  bytes = bytes.substr(0, length);
  Preamble preamble;
  if (!absl::ConsumePrefix(&bytes, kMagic) || bytes.size() < sizeof preamble)
    return absl::DataLossError("it is malformed");
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&preamble), sizeof preamble));
  if (preamble.version > kManifestFormat) {
    return BadInput("it has format ", preamble.version, ", from a later ddpctl. Upgrade this one.");
  }
  if (preamble.header_size > bytes.size() ||
      !header.ParseFromArray(bytes.data(), static_cast<int>(preamble.header_size)))
    return absl::DataLossError("it is malformed");
  bytes.remove_prefix(preamble.header_size);
  return absl::OkStatus();
}

}  // namespace

std::map<int64_t, std::string> ListCheckpoints(const std::string& output,
                                               absl::string_view suffix) {
  std::map<int64_t, std::string> found;
  for (const std::string& name : ListFolder(output + "/checkpoints")) {
    absl::string_view number = name;
    int64_t steps = 0;
    if (absl::ConsumePrefix(&number, "step-") && absl::ConsumeSuffix(&number, suffix) &&
        absl::SimpleAtoi(number, &steps) && steps >= 0) {
      found[steps] = absl::StrCat(output, "/checkpoints/", name);
    }
  }
  return found;
}

absl::Status WriteCheckpointFile(const OutputFolder& folder, const SavedState& state,
                                 const Math& math) {
  v1::CheckpointHeader header = state.header;
  std::vector<absl::string_view> values = state.values;
  for (const auto& [key, value] : math) {
    auto& setting = *header.add_math();
    setting.set_key(key);
    setting.set_value(value);
  }
  const std::string header_bytes = header.SerializeAsString();
  const Preamble preamble = {header.is_manifest() ? kManifestFormat : kWholeFormat,
                             static_cast<uint32_t>(header_bytes.size())};
  values.insert(
      values.begin(),
      {kMagic, {reinterpret_cast<const char*>(&preamble), sizeof preamble}, header_bytes});
  Digest digest;
  for (const absl::string_view part : values) digest.Continue(part);
  const std::string checksum = digest.Hex();
  values.emplace_back(checksum);
  return folder.Write(CheckpointName(header.steps()), values);
}

absl::Status CopyCheckpoints(const std::string& from, const OutputFolder& to) {
  const auto copy = [&](const std::string& name) {
    DDP_ASSIGN_OR_RETURN(const Pages content, Pages::MapFile(absl::StrCat(from, "/", name)));
    return to.Write(name, content.text());
  };
  for (const auto& [step, path] : ListCheckpoints(from)) {
    for (const std::string& name : ListFolder(absl::StrCat(from, "/", ShardsName(step)))) {
      to.MakeFolder(ShardsName(step));
      DDP_RETURN_IF_ERROR(copy(absl::StrCat(ShardsName(step), "/", name)));
    }
    DDP_RETURN_IF_ERROR(copy(CheckpointName(step)));
  }
  return absl::OkStatus();
}

bool IsCheckpoint(absl::string_view content) { return absl::StartsWith(content, kMagic); }

absl::StatusOr<SavedState> ReadCheckpointFile(const std::string& path) {
  absl::StatusOr<Pages> file = Pages::MapFile(path);
  if (!file.ok()) return absl::DataLossError(file.status().message());
  const auto pages = std::make_shared<Pages>(*std::move(file));
  SavedState state = {.values = {pages->text()}, .owner = pages};
  DDP_RETURN_IF_ERROR(Unwrap(state.values[0], state.header));
  return state;
}

std::vector<Range> RangesOf(const v1::ShardFile& file) {
  std::vector<Range> ranges;
  for (int at = 0; at + 1 < file.bounds_size(); at += 2)
    ranges.push_back({file.bounds(at), file.bounds(at + 1)});
  return ranges;
}

std::optional<Pages> MapShardIfSound(const std::string& folder, const v1::ShardFile& file) {
  const absl::StatusOr<Pages> content = Pages::MapFile(absl::StrCat(folder, "/", file.name()));
  int64_t bytes = 0;
  for (const Range range : RangesOf(file)) bytes += range.size();
  if (!content.ok() || std::ssize(content->bytes()) != bytes ||
      Digest().Continue(content->text()).Hex() != file.digest())
    return std::nullopt;
  return *content;
}

absl::StatusOr<bool> ReadNewestCheckpoint(
    const std::string& output, const Math& math, const RateChanges& rates,
    const std::function<absl::Status(const SavedState&)>& take,
    const std::function<void(const std::string&)>& warn, std::optional<int64_t> before) {
  const auto read = [&](const std::string& path) -> absl::Status {
    DDP_ASSIGN_OR_RETURN(const SavedState state, ReadCheckpointFile(path));
    DDP_RETURN_IF_ERROR(CheckSameMath(math, rates, state.header));
    return take(state);
  };
  std::map<int64_t, std::string> paths = ListCheckpoints(output);
  if (before) paths.erase(paths.lower_bound(*before), paths.end());
  for (auto entry = paths.rbegin(); entry != paths.rend(); ++entry) {
    const std::string& path = entry->second;
    const absl::Status status = read(path);
    if (status.ok()) return true;
    if (!absl::IsDataLoss(status)) return Within("cannot continue from " + path, status);
    warn(absl::StrCat(path, " is damaged and was skipped: ", status.message()));
  }
  return false;
}

}  // namespace ddp::runtime
