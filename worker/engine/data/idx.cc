#include "worker/engine/data/idx.h"

#include <map>

namespace ddp::engine {
namespace {

const std::map<char, ElementType>& ElementTypes() {
  static const std::map<char, ElementType> types = {{0x08, kByteType},      {0x09, {'i', 1}},
                                                    {0x0b, {'i', 2, true}}, {0x0c, {'i', 4, true}},
                                                    {0x0d, {'f', 4, true}}, {0x0e, {'f', 8, true}}};
  return types;
}

}  // namespace

bool IsIdx(absl::string_view content) {
  return content.size() >= 4 && content[0] == 0 && content[1] == 0 &&
         ElementTypes().contains(content[2]) && content[3] != 0;
}

Array ReadIdx(const std::string& name, const Pages& content) {
  const auto* bytes = content.as<uint8_t>();
  Shape shape(bytes[3]);
  const int64_t header = 4 + 4 * std::ssize(shape);
  Require(header <= std::ssize(content.bytes()), name, " is truncated. Download or copy it again.");
  for (int64_t at = 4; at < header; ++at) shape[at / 4 - 1] = shape[at / 4 - 1] << 8 | bytes[at];
  return Array::Within(name, content, header, ElementTypes().at(content.text()[2]), shape);
}

}  // namespace ddp::engine
