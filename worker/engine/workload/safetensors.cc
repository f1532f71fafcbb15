#include "worker/engine/workload/safetensors.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <functional>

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

std::string DumpNames(std::vector<std::string> names) {
  for (std::string& name : names) name = IsUtf8(name) ? name : Printable(name);
  return Dump(names);
}

std::string After(const Buffer& buffer, int64_t steps) {
  if (buffer.per_step == 0) return buffer.bytes;
  uint64_t count = 0;
  buffer.bytes.copy(reinterpret_cast<char*>(&count), sizeof count);
  count += buffer.per_step * steps;
  return {reinterpret_cast<const char*>(&count), sizeof count};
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

Pages BytesOf(const json& entry, const Pages& data) {
  const auto [first, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
  Require(first <= end && end <= data.bytes().size(),
          "it is truncated. Download or copy it again.");
  return data.Part(first, end - first);
}

bool IsFloat(const std::string& dtype) {
  return dtype == "F32" || dtype == "F16" || dtype == "BF16" || dtype == "F64";
}

std::vector<float> ReadTensor(const json& entry, const Parameter& parameter, const Pages& data) {
  const std::string what = "the tensor for " + Quoted(parameter.name);
  const auto dtype = entry.at("dtype").get<std::string>();
  Require(IsFloat(dtype), what, " has the type ", Quoted(dtype), ". Save it as floats.");
  const ElementType type =
      dtype == "BF16" ? ElementType{'u', 2} : ElementType{'f', std::stoi(dtype.substr(1)) / 8};
  std::vector<float> values(Volume(parameter.shape));
  Array stored = Array::Within(what, BytesOf(entry, data), 0, type, {std::ssize(values)});
  stored.shape = {1, std::ssize(values)};
  stored.strides = {0, type.size};
  stored.ReadRow(0, values.data());
  for (float& value : values) {
    if (dtype == "BF16") value = std::bit_cast<float>(static_cast<uint32_t>(value) << 16);
  }
  return values;
}

absl::string_view TextOf(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

// Empty if it has another shape, or a type that does not convert.
std::optional<std::string> ReadBuffer(const json& entry, const Buffer& buffer, const Pages& data) {
  const auto dtype = entry.at("dtype").get<std::string>();
  if (entry.at("shape").get<Shape>() != buffer.shape) return std::nullopt;
  if (const Pages bytes = BytesOf(entry, data);
      dtype == buffer.dtype && bytes.text().size() == buffer.bytes.size())
    return std::string(bytes.text());
  if (buffer.dtype != "F32" || !IsFloat(dtype)) return std::nullopt;
  return std::string(
      TextOf(ReadTensor(entry, {.name = buffer.names[0], .shape = buffer.shape}, data)));
}

LoadedWeights Load(const Pages& file, const std::vector<Parameter>& parameters,
                   const std::vector<Buffer>& buffers, std::span<float> weights) {
  uint64_t length = 0;
  const absl::string_view bytes = file.text();
  bytes.copy(reinterpret_cast<char*>(&length), sizeof length);
  Require(bytes.size() > 9 && bytes[8] == '{' && length <= kLongestHeader,
          "it is no safetensors file or checkpoint. Write one with safetensors.torch.save_file.");
  Require(length <= bytes.size() - 8, "it is truncated. Download or copy it again.");
  const json header = json::parse(bytes.begin() + 8, bytes.begin() + 8 + length);
  const Pages data = file.Part(8 + length, bytes.size() - 8 - length);
  LoadedWeights loaded;
  for (const Parameter& parameter : parameters) {
    const json* entry = FindEntry(header, parameter, parameters);
    if (entry == nullptr || entry->at("shape").get<Shape>() != parameter.shape) {
      loaded.missing.push_back(parameter.name);
      continue;
    }
    const std::vector<float> values = ReadTensor(*entry, parameter, data);
    Require(std::ranges::all_of(values, [](float x) { return std::isfinite(x); }),
            "the tensor for ", Quoted(parameter.name),
            " holds NaN or infinity. Use other weights.");
    parameter.Write(values, weights);
  }
  std::vector<Parameter> all = parameters;
  for (const Buffer& buffer : buffers)
    all.push_back({buffer.names[0], {buffer.names.begin() + 1, buffer.names.end()}});
  for (size_t i = 0; i < buffers.size(); ++i) {
    const json* entry = FindEntry(header, all[parameters.size() + i], all);
    if (entry == nullptr) continue;
    const std::optional<std::string> content = ReadBuffer(*entry, buffers[i], data);
    if (!content) loaded.missing.push_back(buffers[i].names[0]);
    if (content && *content != buffers[i].bytes) loaded.buffers[i] = *content;
  }
  if (const auto notes = header.find("__metadata__"); notes != header.end()) {
    json::parse(notes->value("ddp_classes", "[]")).get_to(loaded.schema.classes);
    json::parse(notes->value("ddp_columns", "[]")).get_to(loaded.schema.columns);
  }
  return loaded;
}

}  // namespace

std::string ToSafetensors(const std::vector<Parameter>& parameters, std::span<const float> weights,
                          const Schema& schema, const std::vector<Buffer>& buffers, int64_t steps) {
  json header;
  header["__metadata__"] = {{"format", "pt"},
                            {"ddp_format_version", "1"},
                            {"ddp_classes", DumpNames(schema.classes)},
                            {"ddp_columns", DumpNames(schema.columns)}};
  std::vector<std::function<std::string()>> contents;
  size_t size = 0;
  const auto add = [&](const std::vector<std::string>& names, const std::string& dtype,
                       const Shape& shape, size_t bytes, const auto& content) {
    for (const std::string& name : names) {
      const size_t first = std::exchange(size, size + bytes);
      header[name] = {{"dtype", dtype}, {"shape", shape}, {"data_offsets", {first, size}}};
      contents.emplace_back(content);
    }
  };
  // The widest first, so that each is aligned.
  for (const size_t width : {8, 4, 2, 1, 0}) {
    for (const Parameter& each :
         std::span(parameters).first(width == sizeof(float) ? parameters.size() : 0)) {
      add(each.Names(), "F32", each.shape, Volume(each.shape) * width,
          [&] { return std::string(TextOf(each.Read(weights))); });
    }
    for (const Buffer& each : buffers) {
      if (each.bytes.size() / std::max<int64_t>(Volume(each.shape), 1) == width)
        add(each.names, each.dtype, each.shape, each.bytes.size(),
            [&] { return After(each, steps); });
    }
  }
  std::string text = Dump(header);
  text.resize(RoundUp(std::ssize(text), 8), ' ');
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  text.reserve(text.size() + size);
  for (const auto& content : contents) text += content();
  return text;
}

absl::StatusOr<LoadedWeights> LoadSafetensors(const Pages& file,
                                              const std::vector<Parameter>& parameters,
                                              const std::vector<Buffer>& buffers,
                                              std::span<float> weights) {
  try {
    return Catching([&] { return Load(file, parameters, buffers, weights); });
  } catch (const json::exception&) {
    return BadInput("its header is damaged. Download or copy it again.");
  }
}

}  // namespace ddp::engine
