#include "worker/engine/onnx/tensors.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <set>

#include <absl/strings/numbers.h>

#include "common/base/text.h"
#include "common/os/files.h"

namespace ddp::engine {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "ONNX's raw data is little-endian");

// A tensor keeps its values either as raw bytes or in a typed field.
template <typename Out, typename Raw, typename Typed>
std::vector<Out> Values(const onnx::TensorProto& tensor, const Typed& typed) {
  const std::string& raw = tensor.raw_data();
  const int64_t count = raw.empty() ? typed.size() : int64_t(raw.size() / sizeof(Raw));
  Require(count == Volume(ShapeOf(tensor)) && raw.size() % sizeof(Raw) == 0, "the tensor ",
          Quoted(tensor.name()), " has ", Count(count, "value"), " for the shape ",
          FormatShape(ShapeOf(tensor)), ". Export the model again.");
  if (raw.empty()) return {typed.begin(), typed.end()};
  std::vector<Out> values(count);
  for (int64_t i = 0; i < count; ++i) {
    Raw value;
    std::memcpy(&value, raw.data() + i * sizeof value, sizeof value);
    values[i] = static_cast<Out>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is signed.
  }
  return values;
}

Shape IntegersOf(const onnx::TensorProto& tensor, Element type) {
  // clang-format off
  switch (type) {
    case Element::kInt64: return Values<int64_t, int64_t>(tensor, tensor.int64_data());
    case Element::kUint64: return Values<int64_t, uint64_t>(tensor, tensor.uint64_data());
    case Element::kInt32: return Values<int64_t, int32_t>(tensor, tensor.int32_data());
    case Element::kUint32: return Values<int64_t, uint32_t>(tensor, tensor.uint64_data());
    case Element::kInt16: return Values<int64_t, int16_t>(tensor, tensor.int32_data());
    case Element::kUint16: return Values<int64_t, uint16_t>(tensor, tensor.int32_data());
    case Element::kInt8: return Values<int64_t, int8_t>(tensor, tensor.int32_data());
    default: return Values<int64_t, uint8_t>(tensor, tensor.int32_data());
  }
  // clang-format on
}

bool IsInside(const fs::path& file, const fs::path& folder) {
  std::error_code error;
  const fs::path relative =
      fs::relative(fs::absolute(file), fs::absolute(folder / "."), error);  // Resolves symlinks.
  return !error && !relative.empty() && *relative.begin() != "..";
}

absl::Status Inline(onnx::TensorProto& tensor, const fs::path& folder, int64_t& bytes_left) {
  std::string location;
  int64_t offset = 0;
  int64_t length = -1;
  bool valid = true;
  for (const auto& entry : tensor.external_data()) {
    if (entry.key() == "location") location = entry.value();
    if (entry.key() == "offset") valid &= absl::SimpleAtoi(entry.value(), &offset);
    if (entry.key() == "length") valid &= absl::SimpleAtoi(entry.value(), &length);
  }
  const fs::path path = folder / location;
  if (!valid || offset < 0 || !IsInside(path, folder)) {
    return BadInput(Quoted(location), " is not a place inside the model's folder. ",
                    "Keep the data file beside the model.");
  }
  DDP_ASSIGN_OR_RETURN(const OpenFile file, OpenRegularFile(path));
  if (length < 0) length = file.size - offset;
  if (offset > file.size || length > file.size - offset) {
    return BadInput(path.string(), " is truncated. Copy it again.");
  }
  if ((bytes_left -= length) < 0) return BadInput("the weights exceed the limit of 2 GB.");
  std::string& raw = *tensor.mutable_raw_data();
  raw.resize(length);
  if (pread(file.fd.get(), raw.data(), length, offset) != length) {
    return SystemError("cannot read " + path.string());
  }
  tensor.clear_external_data();
  tensor.clear_data_location();
  return absl::OkStatus();
}

}  // namespace

const onnx::TensorProto* FindInitializer(const onnx::GraphProto& graph, const std::string& name) {
  for (const onnx::TensorProto& tensor : graph.initializer()) {
    if (tensor.name() == name) return &tensor;
  }
  return nullptr;
}

Shape ShapeOf(const onnx::TensorProto& tensor) {
  return {tensor.dims().begin(), tensor.dims().end()};
}

// Models cast to double in passing, and floats serve for that too.
Element ElementOf(int64_t data_type, absl::string_view what) {
  using Type = onnx::TensorProto;
  static const std::map<int64_t, Element> known = {
      {Type::FLOAT, Element::kFloat}, {Type::DOUBLE, Element::kFloat},
      {Type::BOOL, Element::kBool},   {Type::UINT8, Element::kUint8},
      {Type::INT8, Element::kInt8},   {Type::UINT16, Element::kUint16},
      {Type::INT16, Element::kInt16}, {Type::UINT32, Element::kUint32},
      {Type::INT32, Element::kInt32}, {Type::UINT64, Element::kUint64},
      {Type::INT64, Element::kInt64}};
  Require(known.contains(data_type), what,
          " is not float32, an integer or bool. Export the model after model.float().");
  return known.at(data_type);
}

std::optional<std::string> SafetensorsTypeOf(const onnx::TensorProto& tensor) {
  using Type = onnx::TensorProto;
  static const std::map<int, std::pair<const char*, int64_t>> known = {
      {Type::FLOAT, {"F32", 4}},     {Type::DOUBLE, {"F64", 8}},   {Type::FLOAT16, {"F16", 2}},
      {Type::BFLOAT16, {"BF16", 2}}, {Type::BOOL, {"BOOL", 1}},    {Type::UINT8, {"U8", 1}},
      {Type::INT8, {"I8", 1}},       {Type::INT16, {"I16", 2}},    {Type::INT32, {"I32", 4}},
      {Type::INT64, {"I64", 8}},     {Type::COMPLEX64, {"C64", 8}}};
  const auto found = known.find(tensor.data_type());
  if (found == known.end() ||
      std::ssize(tensor.raw_data()) != Volume({Volume(ShapeOf(tensor)), found->second.second}))
    return std::nullopt;
  return found->second.first;
}

std::vector<float> ReadWeights(const onnx::TensorProto& tensor) {
  std::vector<float> values = Values<float, float>(tensor, tensor.float_data());
  Require(!values.empty() &&
              std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); }),
          "the tensor ", Quoted(tensor.name()),
          " is empty or holds NaN or infinity. Export the model with fresh weights.");
  return values;
}

Tensor ReadConstant(const onnx::TensorProto& tensor) {
  const Element type = ElementOf(tensor.data_type(), "the tensor " + Quoted(tensor.name()));
  if (type != Element::kFloat)
    return Tensor::KnownIntegers(ShapeOf(tensor), IntegersOf(tensor, type), type);
  return Tensor::Known(ShapeOf(tensor),
                       tensor.data_type() == onnx::TensorProto::FLOAT
                           ? Values<double, float>(tensor, tensor.float_data())
                           : Values<double, double>(tensor, tensor.double_data()),
                       type);
}

std::vector<std::string> ExternalFiles(const onnx::GraphProto& graph, const fs::path& folder) {
  std::set<std::string> paths;
  for (const onnx::TensorProto& tensor : graph.initializer()) {
    for (const auto& entry : tensor.external_data()) {
      if (entry.key() == "location") paths.insert((folder / entry.value()).lexically_normal());
    }
  }
  std::erase_if(paths, [&](const std::string& path) { return !IsInside(path, folder); });
  return {paths.begin(), paths.end()};
}

absl::Status InlineExternalData(onnx::GraphProto& graph, const fs::path& folder,
                                int64_t byte_limit) {
  for (onnx::TensorProto& tensor : *graph.mutable_initializer()) {
    if (tensor.data_location() != onnx::TensorProto::EXTERNAL) continue;
    DDP_RETURN_IF_ERROR(
        Within("the data of " + Quoted(tensor.name()), Inline(tensor, folder, byte_limit)));
  }
  return absl::OkStatus();
}

}  // namespace ddp::engine
