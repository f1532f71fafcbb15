#include "worker/train/safetensors.h"

#include <nlohmann/json.hpp>

namespace ddp {

// The format: the header's length in 8 bytes, the JSON header, then the tensors without gaps.
std::string ToSafetensors(const std::vector<Parameter>& parameters,
                          std::span<const float> weights) {
  nlohmann::json header;
  header["__metadata__"] = {{"format", "pt"}, {"ddp_format_version", "1"}};
  std::string data;
  for (const Parameter& parameter : parameters) {
    const std::span<const float> values = parameter.In(weights);
    header[parameter.name] = {{"dtype", "F32"},
                              {"shape", parameter.shape},
                              {"data_offsets", {data.size(), data.size() + values.size_bytes()}}};
    data.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  }
  std::string text = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  text.resize(RoundUp(std::ssize(text), 8), ' ');
  const uint64_t length = text.size();
  return absl::StrCat(absl::string_view(reinterpret_cast<const char*>(&length), sizeof length),
                      text, data);
}

}  // namespace ddp
