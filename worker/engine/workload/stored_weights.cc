#include "worker/engine/workload/stored_weights.h"

#include <filesystem>

#include "worker/runtime/checkpoint/checkpoint_file.h"

namespace ddp::engine {
namespace {

std::string ShardFolderOf(const std::string& path, const v1::CheckpointHeader& header) {
  namespace fs = std::filesystem;
  return fs::path(path).parent_path() / fs::path(ShardsName(header.steps())).filename();
}

// The weights, laid out as in training. What no shard has stays zero.
std::string JoinShards(const std::string& path, const v1::CheckpointHeader& manifest) {
  Require(Range{0, Model::kLargestFile}.contains(manifest.weights_size()), "it is malformed.");
  std::string weights(manifest.weights_size() * sizeof(float), 0);
  ReadShards(path, manifest, std::as_writable_bytes(std::span(weights)));
  return weights;
}

// So that both kinds of file match names to a model in one way.
std::string CheckpointAsSafetensors(const std::string& path, std::set<std::string>& absent) {
  const runtime::SavedState saved = Must(runtime::ReadCheckpointFile(path));
  const v1::CheckpointHeader& header = saved.header;
  Require(header.script_state().empty(),
          "it is a script's checkpoint. Give the model.safetensors that the script ends with.");
  const std::string joined = header.is_manifest() ? JoinShards(path, header) : "";
  const absl::string_view bytes = header.is_manifest() ? joined : saved.values[0];
  const Range stored = {0, static_cast<int64_t>(bytes.size() / sizeof(float)) + 1};
  std::vector<Parameter> parameters;
  int64_t end = 0;
  for (const v1::CheckpointHeader::Tensor& tensor : header.tensors()) {
    const Parameter parameter = {.name = tensor.name(),
                                 .shape = {tensor.shape().begin(), tensor.shape().end()},
                                 .offset = header.is_manifest() ? tensor.offset() : end,
                                 .channels_last = tensor.channels_last()};
    Require(stored.contains(parameter.offset) &&
                Volume(parameter.shape) < stored.end - parameter.offset &&
                (!parameter.channels_last || parameter.shape.size() == 4),
            "it is malformed.");
    end = std::max(end, parameter.range().end);
    // Shards leave out what never changes.
    header.is_manifest() && tensor.frozen() ? void(absent.insert(tensor.name()))
                                            : parameters.push_back(parameter);
  }
  std::vector<float> weights(end);
  bytes.copy(reinterpret_cast<char*>(weights.data()), end * sizeof(float));
  return ToSafetensors(parameters, weights, {});
}

LoadedWeights Load(const std::string& path, Model& model) {
  std::set<std::string> absent;
  Pages file = Must(Pages::MapFile(path));
  if (runtime::IsCheckpoint(file.text())) {
    const std::string converted =
        Inside(path, [&] { return CheckpointAsSafetensors(path, absent); });
    file = Must(Pages::Allocate(std::ssize(converted)));
    converted.copy(file.as<char>(), converted.size());
  }
  LoadedWeights loaded = Must(
      Within(path, LoadSafetensors(file, model.parameters(), model.buffers(), model.weights())));
  std::erase_if(loaded.missing, [&](const std::string& name) { return absent.contains(name); });
  for (auto& [index, bytes] : std::exchange(loaded.buffers, {}))
    model.SetBuffer(index, std::move(bytes));
  return loaded;
}

}  // namespace

void ReadShards(const std::string& path, const v1::CheckpointHeader& manifest,
                std::span<std::byte> state) {
  const std::string folder = ShardFolderOf(path, manifest);
  for (const v1::ShardFile& file : manifest.shards()) {
    const std::optional<Pages> content = runtime::MapShardIfSound(folder, file);
    Require(content.has_value(), folder, "/", file.name(),
            " is missing or damaged. Copy that folder along with the checkpoint.");
    absl::string_view rest = content->text();
    for (const Range range : runtime::RangesOf(file)) {
      if (Range{0, std::ssize(state)}.contains(range.first))
        rest.copy(reinterpret_cast<char*>(&state[range.first]),
                  std::min(range.end, std::ssize(state)) - range.first);
      rest = absl::ClippedSubstr(rest, range.size());
    }
  }
}

absl::StatusOr<LoadedWeights> LoadWeights(const std::string& path, Model& model) {
  return Catching([&] { return Load(path, model); });
}

bool IsCheckpoint(const std::string& path) {
  const absl::StatusOr<Pages> file = Pages::MapFile(path);
  return file.ok() && runtime::IsCheckpoint(file->text());
}

std::vector<std::string> FilesBesideWeights(const std::string& path) {
  if (!IsCheckpoint(path)) return {};
  const v1::CheckpointHeader header =
      runtime::ReadCheckpointFile(path).value_or(runtime::SavedState()).header;
  std::vector<std::string> paths;
  // Only names, so that a checkpoint from elsewhere cannot have other files uploaded.
  for (const v1::ShardFile& file : header.shards())
    paths.push_back(ShardFolderOf(path, header) / std::filesystem::path(file.name()).filename());
  return paths;
}

}  // namespace ddp::engine
