#include "worker/graph/onnx/tensors.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include <absl/strings/numbers.h>

#include "common/files.h"
#include "common/text.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "ONNX's raw data is little-endian");

// A tensor keeps its values either as raw bytes or in a typed field.
template <typename Out, typename Stored>
absl::StatusOr<std::vector<Out>> Values(const onnx::TensorProto& tensor,
                                        const google::protobuf::RepeatedField<Stored>& typed) {
  const std::string& raw = tensor.raw_data();
  const int64_t count = raw.empty() ? typed.size() : int64_t(raw.size() / sizeof(Stored));
  if (count != Volume(ShapeOf(tensor)) || raw.size() % sizeof(Stored) != 0) {
    return BadInput("the tensor ", Quoted(tensor.name()), " has ", Count(count, "value"),
                    " for the shape ", FormatShape(ShapeOf(tensor)), ". Export the model again.");
  }
  if (raw.empty()) return std::vector<Out>(typed.begin(), typed.end());
  std::vector<Stored> stored(count);
  std::memcpy(stored.data(), raw.data(), raw.size());
  return std::vector<Out>(stored.begin(), stored.end());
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

bool IsInteger(const onnx::TensorProto& tensor) {
  return tensor.data_type() == onnx::TensorProto::INT64 ||
         tensor.data_type() == onnx::TensorProto::INT32;
}

absl::StatusOr<std::vector<float>> ReadFloats(const onnx::TensorProto& tensor) {
  if (tensor.data_type() != onnx::TensorProto::FLOAT) {
    return BadInput("the tensor ", Quoted(tensor.name()),
                    " is not float32. Export the model after model.float().");
  }
  DDP_ASSIGN_OR_RETURN(std::vector<float> values, Values<float>(tensor, tensor.float_data()));
  if (values.empty() ||
      !std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); })) {
    return BadInput("the tensor ", Quoted(tensor.name()),
                    " is empty or holds NaN or infinity. Export the model with fresh weights.");
  }
  return values;
}

absl::StatusOr<std::vector<int64_t>> ReadIntegers(const onnx::TensorProto& tensor) {
  if (!IsInteger(tensor)) return BadInput("only integer constants are supported.");
  return tensor.data_type() == onnx::TensorProto::INT64
             ? Values<int64_t>(tensor, tensor.int64_data())
             : Values<int64_t>(tensor, tensor.int32_data());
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

}  // namespace ddp
