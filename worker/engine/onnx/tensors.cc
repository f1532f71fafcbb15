#include "worker/engine/onnx/tensors.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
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
    values[i] = static_cast<Out>(value);
  }
  return values;
}

std::vector<double> NumbersOf(const onnx::TensorProto& tensor) {
  using Type = onnx::TensorProto;
  // clang-format off
  switch (tensor.data_type()) {
    case Type::FLOAT: return Values<double, float>(tensor, tensor.float_data());
    case Type::DOUBLE: return Values<double, double>(tensor, tensor.double_data());
    case Type::INT64: return Values<double, int64_t>(tensor, tensor.int64_data());
    case Type::INT32: return Values<double, int32_t>(tensor, tensor.int32_data());
    default: return Values<double, uint8_t>(tensor, tensor.int32_data());
  }
  // clang-format on
}

bool IsInside(const fs::path& file, const fs::path& folder) {
  std::error_code error;
  const fs::path relative = fs::relative(file, folder, error);  // Resolves symlinks.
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

// Exporters cast to double and to bytes in passing, and floats serve for those too.
Element ElementOf(int64_t data_type, absl::string_view what) {
  using Type = onnx::TensorProto;
  if (data_type == Type::FLOAT || data_type == Type::DOUBLE) return Element::kFloat;
  if (data_type == Type::BOOL) return Element::kBool;
  Require(data_type == Type::INT64 || data_type == Type::INT32 || data_type == Type::UINT8, what,
          " is not float32, int64, int32 or bool. Export the model after model.float().");
  return Element::kInteger;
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
  return Tensor::Known(ShapeOf(tensor), NumbersOf(tensor), type);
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
