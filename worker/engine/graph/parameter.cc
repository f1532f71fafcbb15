#include "worker/engine/graph/parameter.h"

#include <fnmatch.h>

#include <map>

#include "common/base/digest.h"
#include "worker/engine/graph/layers.h"

namespace ddp::engine {
namespace {

// Calls visit(place in the shape's order, place in the weights) for each value.
template <typename Visit>
void ForEachValue(const Parameter& parameter, const Visit& visit) {
  const int64_t size = parameter.range().size();
  const int64_t channels = parameter.channels_last ? parameter.shape[1] : 1;
  const int64_t taps = parameter.channels_last ? parameter.shape[2] * parameter.shape[3] : size;
  for (int64_t first = 0; first < size; first += channels * taps) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int64_t tap = 0; tap < taps; ++tap)
        visit(first + channel * taps + tap, parameter.offset + first + tap * channels + channel);
    }
  }
}

}  // namespace

Strided Parameter::layout() const {
  return channels_last ? Strided::InOrder(shape, kChannelsLast) : Strided::Contiguous(shape);
}

std::vector<std::string> Parameter::Names() const {
  std::vector<std::string> names = {name};
  names.insert(names.end(), aliases.begin(), aliases.end());
  return names;
}

std::vector<float> Parameter::Read(std::span<const float> weights) const {
  std::vector<float> values(range().size());
  ForEachValue(*this, [&](int64_t plain, int64_t stored) { values[plain] = weights[stored]; });
  return values;
}

void Parameter::Write(std::span<const float> values, std::span<float> weights) const {
  ForEachValue(*this, [&](int64_t plain, int64_t stored) { weights[stored] = values[plain]; });
}

bool Parameter::Matches(const std::string& pattern) const {
  const auto fits = [&](const std::string& text) {
    return fnmatch(pattern.c_str(), text.c_str(), 0) == 0 ||
           fnmatch((pattern + ".*").c_str(), text.c_str(), 0) == 0;
  };
  return fits(name) || std::any_of(aliases.begin(), aliases.end(), fits);
}

std::string WeightsDigest(const std::vector<Parameter>& parameters,
                          std::span<const float> weights) {
  std::map<std::string, const Parameter*> by_name;
  for (const Parameter& parameter : parameters) by_name[parameter.name] = &parameter;
  Digest digest;
  for (const auto& [name, parameter] : by_name) {
    const std::vector<float> values = parameter->Read(weights);
    digest.Add(name).Add(FormatShape(parameter->shape)).Add(std::as_bytes(std::span(values)));
  }
  return digest.Hex();
}

}  // namespace ddp::engine
