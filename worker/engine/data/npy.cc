#include "worker/engine/data/npy.h"

#include <minizip/unzip.h>

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "common/base/text.h"
#include "worker/engine/data/memo.h"
#include "worker/engine/data/spill.h"

namespace ddp::engine {
namespace {

constexpr size_t kLongestNpyHeader = 1 << 20;
constexpr size_t kMaxMembers = 10'000;

// The header is a Python dictionary. This is the text from a key's value on.
absl::string_view ValueOf(absl::string_view header, absl::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  return colon == absl::string_view::npos
             ? ""
             : absl::StripLeadingAsciiWhitespace(header.substr(colon + 1));
}

ElementType TypeOf(const std::string& name, absl::string_view value) {
  Require(!absl::StartsWith(value, "["), name,
          " holds records. Save each field as an array of its own.");
  Require(value.size() > 3, name, " has a damaged header. Save it again.");
  Require(value[2] != 'O', name,
          " holds pickled Python objects, which are refused because loading ",
          "them can run code. Save an array of numbers with one shape.");
  ElementType type = {value[2], 0};
  const absl::string_view size = value.substr(3, value.find(value[0], 1) - 3);
  if (!absl::SimpleAtoi(size, &type.size)) type.size = 0;
  type.big_endian = value[1] == '>' && type.size > 1;
  return type;
}

Shape ParseNpyShape(const std::string& name, absl::string_view value) {
  bool sound = absl::ConsumePrefix(&value, "(") && absl::StrContains(value, ")");
  Shape shape;
  for (absl::string_view size :
       absl::StrSplit(value.substr(0, value.find(')')), ',', absl::SkipWhitespace())) {
    absl::ConsumeSuffix(&size, "L");  // Python 2's.
    sound &= absl::SimpleAtoi(size, &shape.emplace_back()) && shape.back() >= 0;
  }
  Require(sound, name, " has a damaged header. Save it again.");
  return shape;
}

}  // namespace

bool IsNpy(absl::string_view content) { return absl::StartsWith(content, "\x93NUMPY"); }
bool IsNpz(absl::string_view content) { return absl::StartsWith(content, "PK\x03\x04"); }

Array ReadNpy(const std::string& name, const Pages& memory) {
  const absl::string_view content = memory.text();
  Require(IsNpy(content) && content.size() >= 12, name,
          " is truncated, or no NPY array. Save it again.");
  const auto* bytes = memory.as<uint8_t>();
  Require(bytes[6] >= 1 && bytes[6] <= 3, name, " has NPY version ", bytes[6],
          "; 1 to 3 are known.");
  const size_t start = bytes[6] == 1 ? 10 : 12;
  size_t length = 0;
  for (size_t at = start; at-- > 8;) length = length << 8 | bytes[at];
  Require(length <= kLongestNpyHeader && start + length <= content.size(), name,
          " is truncated, or its header is damaged. Save it again.");
  const absl::string_view header = content.substr(start, length);
  const ElementType type = TypeOf(name, ValueOf(header, "descr"));
  const absl::string_view order = ValueOf(header, "fortran_order");
  const bool fortran = absl::StartsWith(order, "True");
  Require(fortran || absl::StartsWith(order, "False"), name,
          " has a damaged header. Save it again.");
  Array array = Array::Within(name, memory, static_cast<int64_t>(start + length), type,
                              ParseNpyShape(name, ValueOf(header, "shape")));
  for (int64_t axis = 0, stride = type.size; fortran && axis < std::ssize(array.shape);
       stride *= array.shape[axis++])
    array.strides[axis] = stride;
  return array;
}

Npz::Npz(std::string path, Pages content) : path_(std::move(path)), content_(std::move(content)) {
  const std::unique_ptr<void, decltype(&unzClose)> zip(unzOpen64(path_.c_str()), unzClose);
  int code = zip == nullptr ? UNZ_BADZIPFILE : unzGoToFirstFile(zip.get());
  for (; code == UNZ_OK; code = unzGoToNextFile(zip.get())) {
    char name[1024] = {};
    unz_file_info64 info = {};
    int method = 0;
    if (unzGetCurrentFileInfo64(zip.get(), &info, name, sizeof name - 1, nullptr, 0, nullptr, 0) !=
            UNZ_OK ||
        unzOpenCurrentFile2(zip.get(), &method, nullptr, /*raw=*/1) != UNZ_OK) {
      break;
    }
    const Member member = {unzGetCurrentFileZStreamPos64(zip.get()), info.compressed_size,
                           method != 0, info.crc};
    unzCloseCurrentFile(zip.get());
    const size_t size = content_.bytes().size();
    if (member.offset > size || member.packed_size > size - member.offset) break;
    Require(!absl::EndsWith(name, ".pkl"), path_,
            " comes from torch.save. Pickles are refused because ",
            "loading them can run code. Save the tensors with numpy.savez, or a data set with "
            "ddpctl.prepare.");
    if (!absl::EndsWith(name, ".npy") || absl::StartsWith(name, "__MACOSX/")) continue;
    names_.emplace_back(absl::StripSuffix(name, ".npy"));
    members_.push_back(member);
    Require(names_.size() <= kMaxMembers, path_, " holds more than ", WithCommas(kMaxMembers),
            " arrays. Stack the samples into one.");
  }
  Require(code == UNZ_END_OF_LIST_OF_FILE, path_, " is truncated or damaged. Save it again.");
  Require(!names_.empty(), path_,
          " is a zip file without NumPy arrays. Unpack it, or save a spreadsheet as CSV.");
}

bool Npz::Has(const std::string& name) const {
  return std::count(names_.begin(), names_.end(), name) > 0;
}

Array Npz::Read(const std::string& name) const {
  Require(Has(name), path_, " has no array ", Quoted(name), ". ", Suggestion(name, names_));
  const Member& member = members_[std::find(names_.begin(), names_.end(), name) - names_.begin()];
  const std::string full_name = absl::StrCat(path_, "#", name);
  Pages data = content_.Part(member.offset, member.packed_size);
  const std::vector<Pages> unpacked = Memo::For({full_name}).With("member").Recall([&] {
    const Pages plain = member.deflated ? Inflate(full_name, data.text(), true) : data;
    Require(crc32_z(0, plain.as<Bytef>(), plain.bytes().size()) == member.checksum, full_name,
            " is damaged: its checksum is wrong. Copy it again.");
    return std::vector(member.deflated ? 1 : 0, plain);
  });
  if (!unpacked.empty()) data = unpacked[0];
  return ReadNpy(full_name, data);
}

}  // namespace ddp::engine
