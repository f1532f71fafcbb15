#include "worker/engine/train/checkpoint.h"

#include "worker/engine/workload/rates.h"
#include "worker/engine/workload/stored_weights.h"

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

bool HasLayoutOf(const Model& model, const v1::CheckpointHeader& manifest) {
  return manifest.weights_size() == std::ssize(model.weights()) &&
         manifest.slot_size() == model.trained_size() &&
         std::ranges::equal(manifest.tensors(), model.parameters(), {},
                            &v1::CheckpointHeader::Tensor::offset, &Parameter::offset);
}

}  // namespace

void DescribeLayout(const Model& model, v1::CheckpointHeader& manifest) {
  manifest.set_weights_size(std::ssize(model.weights()));
  manifest.set_slot_size(model.trained_size());
  for (int at = 0; at < manifest.tensors_size(); ++at)
    manifest.mutable_tensors(at)->set_offset(model.parameters()[at].offset);
}

absl::StatusOr<TrainingState> DecodeState(const Workload& workload,
                                          const runtime::SavedState& saved,
                                          const std::string& fingerprint, bool has_values) {
  const v1::CheckpointHeader& header = saved.header;
  absl::string_view bytes = saved.values[0];
  if (header.steps() > workload.schedule.total_steps()) {
    return BadInput("it has ", header.steps(), " steps, and the job asks for only ",
                    workload.schedule.total_steps(), ". Raise epochs or steps.");
  }
  const absl::Status malformed = absl::DataLossError("it is malformed");
  if (header.is_manifest() && !HasLayoutOf(workload.model, header)) return malformed;
  for (const int64_t count : {header.steps(), header.evaluations()}) {
    if (count < 0 || count > std::ssize(bytes)) return malformed;
  }
  TrainingState state = {std::vector<float>(has_values ? workload.state_size() : 0),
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
  state.reschedules.assign(header.reschedules().begin(), header.reschedules().end());
  if (const auto change = RescheduleSince(header, workload)) state.reschedules.push_back(*change);
  if (!best.empty()) state.best_weights = std::make_shared<std::vector<float>>(std::move(best));
  return state;
}

absl::StatusOr<std::vector<float>> ReadStoredValues(const Workload& workload,
                                                    const std::string& path) {
  DDP_ASSIGN_OR_RETURN(const runtime::SavedState saved,
                       Within(path, runtime::ReadCheckpointFile(path)));
  const bool is_whole = !saved.header.is_manifest();
  DDP_ASSIGN_OR_RETURN(TrainingState state,
                       Within(path, DecodeState(workload, saved, "", is_whole)));
  if (is_whole) return std::move(state.values);
  std::vector<float> values = workload.model.weights();  // Shards leave out the frozen ones.
  values.resize(workload.state_size());
  DDP_RETURN_IF_ERROR(
      Catching([&] { ReadShards(path, saved.header, std::as_writable_bytes(std::span(values))); }));
  return values;
}

runtime::SavedState EncodeState(const Workload& workload,
                                std::shared_ptr<const TrainingState> state,
                                const std::string& fingerprint) {
  v1::CheckpointHeader header;
  header.set_steps(state->steps());
  header.set_train_seconds(state->train_seconds);
  header.set_slots(workload.slots);
  header.set_evaluations(std::ssize(state->validations));
  header.set_has_best_weights(state->best_weights != nullptr);
  header.mutable_reschedules()->Add(state->reschedules.begin(), state->reschedules.end());
  if (!state->mixed) header.set_fingerprint(fingerprint);

  for (const Parameter& parameter : workload.model.parameters()) {
    auto& tensor = *header.add_tensors();
    tensor.set_name(parameter.name);
    tensor.set_channels_last(parameter.channels_last);
    tensor.set_frozen(parameter.frozen);
    tensor.mutable_shape()->Add(parameter.shape.begin(), parameter.shape.end());
  }
  std::vector<absl::string_view> parts;
  const auto put = [&](std::span<const float> values) { parts.push_back(BytesOf(values)); };
  ForEachTensor(workload.model, std::span(state->values), put);
  if (state->best_weights) ForEachTensor(workload.model, std::span(*state->best_weights), put);
  parts.push_back(BytesOf<BatchStats>(state->history));
  parts.push_back(BytesOf<EvalMetrics>(state->validations));
  return {std::move(header), std::move(parts), std::move(state)};
}

runtime::CheckpointRanking RankCheckpoints(const Workload& workload,
                                           std::shared_ptr<const TrainingState> state) {
  const int64_t best = BestOf(state->validations, workload.spec.evaluation().early_stopping());
  if (best >= 0) return {state->validations[best].step};
  const int64_t epoch = workload.schedule.steps_per_epoch();
  return {
      std::nullopt, [epoch, state = std::move(state)](int64_t step) {
        return Summarize(state->history, {std::max<int64_t>(step - epoch, 0), step}).mean_loss();
      }};
}

}  // namespace ddp::engine
