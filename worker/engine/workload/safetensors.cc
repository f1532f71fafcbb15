#include "worker/engine/workload/safetensors.h"

#include <bit>
#include <cmath>
#include <cstring>

#include <nlohmann/json.hpp>

#include "common/base/text.h"

// The format: the header's length in 8 bytes, the JSON header, then the tensors without gaps.
namespace ddp::engine {
namespace {

using nlohmann::json;

constexpr uint64_t kLongestHeader = 100'000'000;

std::string Dump(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

bool EndsInPath(const std::string& longer, const std::string& shorter) {
  return longer.ends_with("." + shorter);
}

// A name of the file's that is another parameter's own is not for this one.
const json* FindEntry(const json& header, const Parameter& parameter,
                      const std::vector<Parameter>& all) {
  const std::vector<std::string> names = parameter.Names();
  for (const std::string& name : names) {
    if (header.contains(name)) return &header[name];
  }
  for (const std::string& name : names) {
    std::vector<const json*> found;
    for (auto entry = header.begin(); entry != header.end(); ++entry) {
      const std::string& key = entry.key();
      if (!EndsInPath(name, key) && !EndsInPath(key, name)) continue;
      const bool taken = std::any_of(all.begin(), all.end(), [&](const Parameter& other) {
        return other.name == key ||
               (EndsInPath(other.name, key) && other.name.size() < name.size()) ||
               (EndsInPath(key, other.name) && other.name.size() > name.size());
      });
      if (!taken) found.push_back(&*entry);
    }
    if (found.size() == 1) return found[0];
  }
  return nullptr;
}

std::vector<float> ReadTensor(const json& entry, const Parameter& parameter, const Pages& data) {
  const std::string what = "the tensor for " + Quoted(parameter.name);
  const auto dtype = entry.at("dtype").get<std::string>();
  const auto [first, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
  Require(first <= end && end <= data.bytes().size(),
          "it is truncated. Download or copy it again.");
  Require(dtype == "F32" || dtype == "F16" || dtype == "BF16" || dtype == "F64", what,
          " has the type ", Quoted(dtype), ". Save it as floats.");
  const ElementType type =
      dtype == "BF16" ? ElementType{'u', 2} : ElementType{'f', std::stoi(dtype.substr(1)) / 8};
  std::vector<float> values(Volume(parameter.shape));
  Array stored = Array::Within(what, data.Part(first, end - first), 0, type, {std::ssize(values)});
  stored.shape = {1, std::ssize(values)};
  stored.strides = {0, type.size};
  stored.ReadRow(0, values.data());
  for (float& value : values) {
    if (dtype == "BF16") value = std::bit_cast<float>(static_cast<uint32_t>(value) << 16);
    if (!std::isfinite(value)) Refuse(what, " holds NaN or infinity. Use other weights.");
  }
  return values;
}

LoadedWeights Load(const Pages& file, const std::vector<Parameter>& parameters,
                   std::span<float> weights) {
  uint64_t length = 0;
  const absl::string_view bytes = file.text();
  bytes.copy(reinterpret_cast<char*>(&length), sizeof length);
  Require(bytes.size() > 9 && bytes[8] == '{' && length <= kLongestHeader,
          "it is no safetensors file. Write one with safetensors.torch.save_file.");
  Require(length <= bytes.size() - 8, "it is truncated. Download or copy it again.");
  const json header = json::parse(bytes.begin() + 8, bytes.begin() + 8 + length);
  const Pages data = file.Part(8 + length, bytes.size() - 8 - length);
  LoadedWeights loaded;
  for (const Parameter& parameter : parameters) {
    const json* entry = FindEntry(header, parameter, parameters);
    if (entry == nullptr || entry->at("shape").get<Shape>() != parameter.shape) {
      loaded.missing.push_back(parameter.name);
    } else {
      parameter.Write(ReadTensor(*entry, parameter, data), weights);
    }
  }
  if (const auto notes = header.find("__metadata__"); notes != header.end()) {
    json::parse(notes->value("ddp_classes", "[]")).get_to(loaded.schema.classes);
    json::parse(notes->value("ddp_columns", "[]")).get_to(loaded.schema.columns);
  }
  return loaded;
}

}  // namespace

std::string ToSafetensors(const std::vector<Parameter>& parameters, std::span<const float> weights,
                          const Schema& schema) {
  json header;
  header["__metadata__"] = {{"format", "pt"},
                            {"ddp_format_version", "1"},
                            {"ddp_classes", Dump(schema.classes)},
                            {"ddp_columns", Dump(schema.columns)}};
  std::vector<const Parameter*> order;
  size_t size = 0;
  for (const Parameter& parameter : parameters) {
    for (const std::string& name : parameter.Names()) {
      const size_t first = std::exchange(size, size + Volume(parameter.shape) * sizeof(float));
      header[name] = {
          {"dtype", "F32"}, {"shape", parameter.shape}, {"data_offsets", {first, size}}};
      order.push_back(&parameter);
    }
  }
  std::string text = Dump(header);
  text.resize(RoundUp(std::ssize(text), 8), ' ');
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  text.reserve(text.size() + size);
  for (const Parameter* parameter : order) {
    const std::vector<float> values = parameter->Read(weights);
    text.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  }
  return text;
}

absl::StatusOr<LoadedWeights> LoadSafetensors(const std::string& path,
                                              const std::vector<Parameter>& parameters,
                                              std::span<float> weights) {
  DDP_ASSIGN_OR_RETURN(const Pages file, Pages::MapFile(path));
  try {
    return Within(path, Catching([&] { return Load(file, parameters, weights); }));
  } catch (const json::exception&) {
    return BadInput(path, ": its header is damaged. Download or copy it again.");
  }
}

}  // namespace ddp::engine
