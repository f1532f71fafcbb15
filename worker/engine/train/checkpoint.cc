#include "worker/engine/train/checkpoint.h"

namespace ddp::engine {
namespace {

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

absl::StatusOr<TrainingState> Decode(const v1::CheckpointHeader& header, absl::string_view bytes,
                                     const Workload& workload, const std::string& fingerprint) {
  if (header.steps() > workload.schedule.total_steps()) {
    return BadInput("it has ", header.steps(), " steps, and the job asks for only ",
                    workload.schedule.total_steps(), ". Raise epochs or steps.");
  }
  const absl::Status malformed = absl::DataLossError("it is malformed");
  for (const int64_t count : {header.steps(), header.evaluations()}) {
    if (count < 0 || count > std::ssize(bytes)) return malformed;
  }
  TrainingState state = {std::vector<float>(workload.state_size()),
                         std::vector<BatchStats>(header.steps()), header.train_seconds(),
                         header.fingerprint() != fingerprint,
                         std::vector<EvalMetrics>(header.evaluations())};
  std::vector<float> best(header.has_best_weights() ? workload.model.weights().size() : 0);
  bool whole = true;
  for (std::vector<float>* floats : {&state.values, &best}) {
    ForEachTensor(workload.model, std::span(*floats),
                  [&](std::span<float> values) { whole &= Take(bytes, values); });
  }
  if (!whole || !Take<BatchStats>(bytes, state.history) ||
      !Take<EvalMetrics>(bytes, state.validations) || !bytes.empty())
    return malformed;
  if (!best.empty()) state.best_weights = std::make_shared<std::vector<float>>(std::move(best));
  return state;
}

}  // namespace

absl::Status WriteCheckpoint(const runtime::OutputFolder& folder, const Workload& workload,
                             const TrainingState& state, const std::string& fingerprint) {
  v1::CheckpointHeader header;
  header.set_steps(state.steps());
  header.set_train_seconds(state.train_seconds);
  header.set_slots(workload.slots);
  header.set_evaluations(std::ssize(state.validations));
  header.set_has_best_weights(state.best_weights != nullptr);
  if (!state.mixed) header.set_fingerprint(fingerprint);

  for (const Parameter& parameter : workload.model.parameters()) {
    auto& tensor = *header.add_tensors();
    tensor.set_name(parameter.name);
    tensor.set_channels_last(parameter.channels_last);
    tensor.set_frozen(parameter.frozen);
    tensor.mutable_shape()->Add(parameter.shape.begin(), parameter.shape.end());
  }
  std::vector<absl::string_view> pieces;
  const auto put = [&](std::span<const float> values) { pieces.push_back(BytesOf(values)); };
  ForEachTensor(workload.model, std::span(state.values), put);
  if (state.best_weights) ForEachTensor(workload.model, std::span(*state.best_weights), put);
  pieces.push_back(BytesOf<BatchStats>(state.history));
  pieces.push_back(BytesOf<EvalMetrics>(state.validations));
  return runtime::WriteCheckpointFile(folder, header, workload.Math(), pieces);
}

absl::StatusOr<std::optional<TrainingState>> LoadNewestCheckpoint(
    const Workload& workload, const std::string& fingerprint,
    const std::function<void(const std::string&)>& warn) {
  std::optional<TrainingState> state;
  const auto take = [&](const v1::CheckpointHeader& header, absl::string_view values) {
    DDP_ASSIGN_OR_RETURN(state, Decode(header, values, workload, fingerprint));
    return absl::OkStatus();
  };
  DDP_RETURN_IF_ERROR(
      runtime::ReadNewestCheckpoint(workload.spec.output(), workload.Math(), take, warn).status());
  return state;
}

}  // namespace ddp::engine
