#include "worker/runtime/output/tensorboard.h"

#include <array>
#include <bit>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>
#include <nlohmann/json.hpp>

#include "ddp/v1/tensorboard.pb.h"

namespace ddp::runtime {
namespace {

constexpr auto kCastagnoli = [] {
  std::array<uint32_t, 256> table = {};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit)
      table[byte] = (table[byte] >> 1) ^ (table[byte] % 2 * 0x82f63b78);
  }
  return table;
}();

template <typename T>
std::string BytesOf(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// The bytes, then their CRC-32C, masked as the format has it.
std::string Sealed(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) crc = (crc >> 8) ^ kCastagnoli[(crc ^ byte) & 0xff];
  return bytes + BytesOf<uint32_t>(std::rotr(~crc, 15) + 0xa282ead8);
}

std::string RecordOf(v1::BoardEvent& event) {
  event.set_time(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  const std::string bytes = event.SerializeAsString();
  return Sealed(BytesOf<uint64_t>(bytes.size())) + Sealed(bytes);
}

}  // namespace

std::string BoardHeader() {
  v1::BoardEvent event;
  event.set_file_version("brain.Event:2");
  return RecordOf(event);
}

std::string BoardRecords(absl::string_view group, absl::string_view json_lines) {
  std::string records;
  for (const absl::string_view line : absl::StrSplit(json_lines, '\n', absl::SkipEmpty())) {
    const auto fields =
        nlohmann::json::parse(line.begin(), line.end(), nullptr, /*allow_exceptions=*/false);
    if (!fields.is_object()) continue;
    v1::BoardEvent event;
    for (const auto& [name, value] : fields.items()) {
      if (!value.is_number() || name == "samples" || name == "top_k") continue;
      if (name == "step") {
        event.set_step(value.get<int64_t>());
        continue;
      }
      v1::BoardEvent::Scalar& scalar = *event.mutable_summary()->add_scalars();
      scalar.set_tag(absl::StrCat(group, "/", name));
      scalar.set_value(value.get<float>());
    }
    records += RecordOf(event);
  }
  return records;
}

}  // namespace ddp::runtime
