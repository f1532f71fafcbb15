#include "worker/train/checkpoint.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>

#include "common/digest.h"
#include "common/files.h"
#include "common/pages.h"
#include "ddp/v1/stored.pb.h"

namespace ddp {
namespace {

constexpr char kMagic[] = "DDPCKPT\n";
constexpr uint32_t kFormatVersion = 1;
constexpr size_t kChecksumBytes = 32;

template <typename T>
absl::string_view BytesOf(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

template <typename T>
bool Take(absl::string_view& bytes, std::span<T> values) {
  if (bytes.size() < values.size_bytes()) return false;
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(values.data()), values.size_bytes()));
  return true;
}

// Calls visit(floats) for each tensor's weights, and then for each of the optimizer's vectors
// that `values` holds.
template <typename Floats, typename Visit>
void ForEachTensor(const Model& model, std::span<Floats> values, const Visit& visit) {
  for (size_t start = 0; start < values.size();
       start += start == 0 ? model.weights().size() : model.trained_size()) {
    for (const Parameter& parameter : model.parameters()) {
      if (start == 0 || !parameter.frozen)
        visit(values.subspan(start + parameter.offset, Volume(parameter.shape)));
    }
  }
}

absl::Status CheckSameMath(const Workload& workload, const v1::CheckpointHeader& header) {
  std::map<std::string, std::string> now = workload.Math();
  std::vector<std::string> changes;
  for (const auto& setting : header.math()) {
    if (now[setting.key()] == setting.value()) continue;
    changes.push_back(
        absl::StrCat(setting.key(), " was ", setting.value(), " and is now ", now[setting.key()]));
  }
  if (!changes.empty()) {
    return BadInput("the job has changed: ", absl::StrJoin(changes, "; "),
                    ". Undo that, or start afresh in another output.");
  }
  if (header.steps() > workload.schedule.total_steps()) {
    return BadInput("it has ", header.steps(), " steps, and the job asks for only ",
                    workload.schedule.total_steps(), ". Raise epochs or steps.");
  }
  return absl::OkStatus();
}

// DataLoss means that an older checkpoint should be tried.
absl::StatusOr<TrainingState> Decode(absl::string_view bytes, const Workload& workload,
                                     const std::string& fingerprint) {
  const size_t length = bytes.size() - std::min(bytes.size(), kChecksumBytes);
  if (Digest().Continue(bytes.substr(0, length)).Hex() != bytes.substr(length))
    return absl::DataLossError("its checksum is wrong");
  bytes = bytes.substr(0, length);
  uint32_t numbers[2] = {};
  auto& [version, header_size] = numbers;
  const absl::Status malformed = absl::DataLossError("it is malformed");
  if (!absl::ConsumePrefix(&bytes, kMagic) || !Take<uint32_t>(bytes, numbers)) return malformed;
  if (version > kFormatVersion)
    return BadInput("it has format ", version, ", from a later ddpctl. Upgrade this one.");
  v1::CheckpointHeader header;
  if (header_size > bytes.size() ||
      !header.ParseFromArray(bytes.data(), static_cast<int>(header_size)))
    return malformed;
  bytes.remove_prefix(header_size);
  DDP_RETURN_IF_ERROR(CheckSameMath(workload, header));
  for (const int64_t count : {header.steps(), header.evaluations()}) {
    if (count < 0 || count > std::ssize(bytes)) return malformed;
  }
  TrainingState state = {std::vector<float>(workload.state_size()),
                         std::vector<Totals>(header.steps()), header.train_seconds(),
                         header.fingerprint() != fingerprint,
                         std::vector<Score>(header.evaluations())};
  std::vector<float> best(header.has_best_weights() ? workload.model.weights().size() : 0);
  bool whole = true;
  for (std::vector<float>* floats : {&state.values, &best}) {
    ForEachTensor(workload.model, std::span(*floats),
                  [&](std::span<float> values) { whole &= Take(bytes, values); });
  }
  if (!whole || !Take<Totals>(bytes, state.history) || !Take<Score>(bytes, state.validations) ||
      !bytes.empty())
    return malformed;
  if (!best.empty()) state.best_weights = std::make_shared<std::vector<float>>(std::move(best));
  return state;
}

}  // namespace

std::string CheckpointName(int64_t steps) {
  return absl::StrFormat("checkpoints/step-%09d.ckpt", steps);
}

std::map<int64_t, std::string> ListCheckpoints(const std::string& output) {
  std::map<int64_t, std::string> found;
  for (const std::string& name : ListFolder(output + "/checkpoints")) {
    absl::string_view number = name;
    int64_t steps = 0;
    if (absl::ConsumePrefix(&number, "step-") && absl::ConsumeSuffix(&number, ".ckpt") &&
        absl::SimpleAtoi(number, &steps) && steps >= 0) {
      found[steps] = absl::StrCat(output, "/checkpoints/", name);
    }
  }
  return found;
}

absl::Status WriteCheckpoint(const OutputFolder& folder, const Workload& workload,
                             const TrainingState& state, const std::string& fingerprint) {
  v1::CheckpointHeader header;
  header.set_steps(state.steps());
  header.set_train_seconds(state.train_seconds);
  header.set_slots(workload.slots);
  header.set_evaluations(std::ssize(state.validations));
  header.set_has_best_weights(state.best_weights != nullptr);
  if (!state.mixed) header.set_fingerprint(fingerprint);
  for (const auto& [key, value] : workload.Math()) {
    auto& setting = *header.add_math();
    setting.set_key(key);
    setting.set_value(value);
  }
  for (const Parameter& parameter : workload.model.parameters()) {
    auto& tensor = *header.add_tensors();
    tensor.set_name(parameter.name);
    tensor.set_channels_last(parameter.channels_last);
    tensor.set_frozen(parameter.frozen);
    tensor.mutable_shape()->Add(parameter.shape.begin(), parameter.shape.end());
  }
  const std::string header_bytes = header.SerializeAsString();
  const uint32_t numbers[] = {kFormatVersion, static_cast<uint32_t>(header_bytes.size())};
  std::vector<absl::string_view> pieces = {kMagic, BytesOf<uint32_t>(numbers), header_bytes};
  const auto put = [&](std::span<const float> values) { pieces.push_back(BytesOf(values)); };
  ForEachTensor(workload.model, std::span(state.values), put);
  if (state.best_weights) ForEachTensor(workload.model, std::span(*state.best_weights), put);
  pieces.push_back(BytesOf<Totals>(state.history));
  pieces.push_back(BytesOf<Score>(state.validations));
  Digest digest;
  for (const absl::string_view piece : pieces) digest.Continue(piece);
  const std::string checksum = digest.Hex();
  pieces.emplace_back(checksum);
  return folder.Write(CheckpointName(state.steps()), pieces);
}

absl::StatusOr<std::optional<TrainingState>> LoadNewestCheckpoint(
    const Workload& workload, const std::string& fingerprint,
    const std::function<void(const std::string&)>& warn) {
  const std::map<int64_t, std::string> paths = ListCheckpoints(workload.spec.output());
  for (auto entry = paths.rbegin(); entry != paths.rend(); ++entry) {
    const std::string& path = entry->second;
    const absl::StatusOr<Pages> bytes = Pages::MapFile(path);
    absl::StatusOr<TrainingState> state = bytes.ok()
                                              ? Decode(bytes->text(), workload, fingerprint)
                                              : absl::DataLossError(bytes.status().message());
    if (state.ok()) return *std::move(state);
    if (!absl::IsDataLoss(state.status()))
      return Within("cannot continue from " + path, state.status());
    warn(absl::StrCat(path, " is damaged and was skipped: ", state.status().message()));
  }
  return std::nullopt;
}

}  // namespace ddp
