// Seeded damage to sound files. Each result must be read or refused, never crash or hang. The
// asan preset makes this strict, and DDP_FUZZ_ROUNDS longer.

#include <random>

#include <zlib.h>

#include "tests/support/data.h"
#include "worker/engine/workload/safetensors.h"

namespace ddp::engine {
namespace {

using namespace std::string_literals;

std::string Damaged(std::string bytes, std::mt19937& random) {
  static const std::vector<std::string> pieces = {"\0"s,
                                                  "\xff\xff\xff\xff",
                                                  "\xff\xff\xff\x7f",
                                                  "\"",
                                                  ",",
                                                  "\n",
                                                  "-1",
                                                  "0",
                                                  "99999999999",
                                                  "(",
                                                  ")",
                                                  "'",
                                                  "O",
                                                  "1e40",
                                                  "9223372036854775807",
                                                  "[",
                                                  "{"};
  for (int edits = 1 + static_cast<int>(random() % 3); edits > 0 && !bytes.empty(); --edits) {
    const size_t at = random() % bytes.size();
    const std::string& piece = pieces[random() % pieces.size()];
    const auto kind = random() % 8;
    if (kind < 3) bytes[at] = static_cast<char>(bytes[at] ^ 1 << random() % 8);
    if (kind == 3 || kind == 4) bytes.replace(at, piece.size(), piece);
    if (kind == 5) bytes.insert(at, piece);
    if (kind == 6) bytes.erase(at, 1 + random() % 4);
    if (kind == 7) bytes.resize(at);
  }
  return bytes;
}

template <typename Read>
void Fuzz(const std::string& name, const std::string& sound, const Read& read) {
  const TempFolder folder;
  ASSERT_EQ(read(folder.Write(name, sound)), absl::OkStatus());
  const char* asked = std::getenv("DDP_FUZZ_ROUNDS");
  std::mt19937 random(1);
  int refused = 0;
  for (int round = asked == nullptr ? 3000 : std::atoi(asked); round > 0; --round) {
    const std::string path = folder.Write(name, Damaged(sound, random));
    const absl::Status status = read(path);
    if (status.ok()) continue;
    ASSERT_THAT(std::string(status.message()), HasSubstr(path));
    ++refused;
  }
  EXPECT_GT(refused, 100);
}

void FuzzData(const std::string& name, const std::string& sound, bool labelled = false,
              const v1::DataSpec& spec = {}) {
  Fuzz(name, sound,
       [&](const std::string& path) { return LoadInputs(path, spec, labelled).status(); });
}

std::string Npy(const std::string& header, size_t bytes) {
  return "\x93NUMPY\x01\0"s + static_cast<char>(header.size()) + '\0' + header +
         std::string(bytes, '\1');
}

const std::string& FortranNpy() {
  static const std::string npy =
      Npy("{'descr': '>i2', 'fortran_order': True, 'shape': (3, 2, 2), }\n", 24);
  return npy;
}

std::string Little(size_t value, int bytes) {
  std::string text;
  for (int i = 0; i < bytes; ++i) text += static_cast<char>(value >> 8 * i);
  return text;
}

TEST(Fuzz, Idx) { FuzzData("file", "\0\0\x0b\x02\0\0\0\x02\0\0\0\x02\1\2\3\4\5\6\7\x08"s); }
TEST(Fuzz, Npy) { FuzzData("file", FortranNpy()); }
TEST(Fuzz, Csv) {
  FuzzData("file.csv", "a,\"b c\",label\r\n1.5,-2,cat\r\n\"3\",4e1,dog\r\n", true);
}

TEST(Fuzz, Npz) {
  const std::string& npy = FortranNpy();
  const std::string about =
      Little(20, 2) + Little(0, 8) +
      Little(crc32_z(0, reinterpret_cast<const Bytef*>(npy.data()), npy.size()), 4) +
      Little(npy.size(), 4) + Little(npy.size(), 4) + Little(5, 4);
  const std::string member = "PK\3\4" + about + "x.npy" + npy;
  const std::string index = "PK\1\2" + Little(20, 2) + about + std::string(14, '\0') + "x.npy";
  FuzzData("file", member + index + "PK\5\6" + Little(0, 4) + Little(1, 2) + Little(1, 2) +
                       Little(index.size(), 4) + Little(member.size(), 4) + Little(0, 2));
}

TEST(Fuzz, Tokens) {
  v1::DataSpec spec;
  spec.mutable_tokens()->set_context(4);
  spec.mutable_tokens()->set_stride(3);
  spec.mutable_tokens()->set_dtype("uint16");
  FuzzData("file", Npy("{'descr': '<u2', 'fortran_order': False, 'shape': (12,), }\n", 24), true,
           spec);
}

TEST(Fuzz, Safetensors) {
  const std::vector<Parameter> parameters = {{"a.weight", {"b.weight"}, {2, 3}},
                                             {"a.bias", {}, {2}, 6}};
  std::vector<float> weights(8, 1);
  Fuzz("file", ToSafetensors(parameters, weights, {{"cat"}, {"x"}}), [&](const std::string& path) {
    const absl::StatusOr<Pages> file = Pages::MapFile(path);
    return Within(
        path, file.ok() ? LoadSafetensors(*file, parameters, {}, weights).status() : file.status());
  });
}

}  // namespace
}  // namespace ddp::engine
