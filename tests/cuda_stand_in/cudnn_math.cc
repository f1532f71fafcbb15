// Convolutions, computed from cuDNN's descriptors alone.

#include <algorithm>
#include <array>
#include <numeric>

#include "tests/cuda_stand_in/cudnn_descriptor.h"

namespace stand_in {
namespace {

using Sizes = std::vector<int64_t>;

struct Tensor {
  Tensor(const Descriptor& source, const Descriptor* pack)
      : id(source.Ints(CUDNN_ATTR_TENSOR_UNIQUE_ID).at(0)),
        sizes(source.Ints(CUDNN_ATTR_TENSOR_DIMENSIONS)),
        strides(source.Ints(CUDNN_ATTR_TENSOR_STRIDES)),
        narrow(
            source.All<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE).at(0) ==
            CUDNN_DATA_BFLOAT16) {
    Require(sizes.size() == 4 && strides.size() == 4, "a tensor must have four dimensions");
    if (pack == nullptr) return;
    const Sizes ids = pack->Ints(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    const auto found = std::find(ids.begin(), ids.end(), id);
    Require(found != ids.end(), "the variant pack lacks a tensor");
    data = pack->All<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR)
               .at(found - ids.begin());
    RequireDevice(data, extent() * (narrow ? 2 : 4), "a cuDNN tensor",
                  source.Ints(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT).at(0));
  }

  int64_t Index(int64_t a, int64_t b, int64_t c, int64_t d) const {
    return a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }
  int64_t extent() const {
    return Index(sizes[0] - 1, sizes[1] - 1, sizes[2] - 1, sizes[3] - 1) + 1;
  }

  // Calls `visit` with each element's index, with the second axis moved to the end.
  template <typename Visit>
  void ChannelsLast(Visit visit) const {
    for (int64_t pixel = 0; pixel < sizes[0] * sizes[2] * sizes[3]; ++pixel) {
      for (int64_t channel = 0; channel < sizes[1]; ++channel)
        visit(Index(pixel / sizes[3] / sizes[2], channel, pixel / sizes[3] % sizes[2],
                    pixel % sizes[3]));
    }
  }

  std::vector<float> Read(bool tensor_cores) const {
    std::vector<float> values;
    ChannelsLast([&](int64_t i) {
      const float stored =
          narrow ? FromBfloat16(static_cast<uint16_t*>(data)[i]) : static_cast<float*>(data)[i];
      values.push_back(tensor_cores && !narrow ? ToTf32(stored) : stored);
    });
    return values;
  }

  void Write(const std::vector<float>& values) const {
    ChannelsLast([&, value = values.begin()](int64_t i) mutable {
      if (narrow) static_cast<uint16_t*>(data)[i] = ToBfloat16(*value++);
      if (!narrow) static_cast<float*>(data)[i] = *value++;
    });
  }

  int64_t id;
  Sizes sizes, strides;
  bool narrow;
  void* data = nullptr;
};

enum Role { kX, kW, kY };

struct Convolution {
  Convolution(const Descriptor& operation, const Descriptor* pack) {
    std::array<cudnnBackendAttributeName_t, 6> names = {};
#define DDP_NAMES(P, X, W, Y) \
  { P##X, P##W, P##Y, P##CONV_DESC, P##ALPHA, P##BETA }
    if (operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR) {
      names = DDP_NAMES(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_, X, W, Y);
    } else if (operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR) {
      names = DDP_NAMES(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_, DX, W, DY);
      written = kX;
    } else {
      names = DDP_NAMES(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_, X, DW, DY);
      written = kW;
    }
#undef DDP_NAMES
    for (const Role role : {kX, kW, kY}) tensors.emplace_back(operation.Link(names[role]), pack);
    const Descriptor& geometry = operation.Link(names[3]);
    Require(operation.All<float>(names[4], CUDNN_TYPE_FLOAT).at(0) == 1 &&
                operation.All<float>(names[5], CUDNN_TYPE_FLOAT).at(0) == 0 &&
                geometry.All<int>(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE)
                        .at(0) == CUDNN_CROSS_CORRELATION &&
                geometry.All<int>(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE).at(0) ==
                    CUDNN_DATA_FLOAT &&
                geometry.Ints(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS).at(0) == 2,
            "a convolution that the stand-in lacks");
    pad = geometry.Ints(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
    stride = geometry.Ints(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
    dilation = geometry.Ints(CUDNN_ATTR_CONVOLUTION_DILATIONS);
    const Sizes after = geometry.Ints(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS);
    const Sizes& x = tensors[kX].sizes;
    const Sizes& w = tensors[kW].sizes;
    const auto out = [&](int i) {
      return (x[2 + i] + pad.at(i) + after.at(i) - (w[2 + i] - 1) * dilation.at(i) - 1) /
                 stride.at(i) +
             1;
    };
    Require(x[1] % w[1] == 0 && tensors[kY].sizes == Sizes{x[0], w[0], out(0), out(1)},
            "a convolution's shapes do not fit");
  }

  // All three kinds visit the same triples of elements, and add to a different one of them.
  std::vector<float> Compute(bool tensor_cores) const {
    std::vector<float> values[3];
    for (const Role role : {kX, kW, kY}) {
      values[role] = role == written ? std::vector<float>(tensors[role].extent())
                                     : tensors[role].Read(tensor_cores);
    }
    const Sizes& x = tensors[kX].sizes;
    const Sizes& w = tensors[kW].sizes;
    const Sizes& y = tensors[kY].sizes;
    for (int64_t pixel = 0; pixel < y[0] * y[2] * y[3]; ++pixel) {
      for (int64_t tap = 0; tap < w[2] * w[3]; ++tap) {
        const int64_t row = pixel / y[3] % y[2] * stride[0] + tap / w[3] * dilation[0] - pad[0];
        const int64_t column = pixel % y[3] * stride[1] + tap % w[3] * dilation[1] - pad[1];
        if (row < 0 || row >= x[2] || column < 0 || column >= x[3]) continue;
        AddTap(&values[kX][((pixel / y[3] / y[2] * x[2] + row) * x[3] + column) * x[1]],
               &values[kW][tap * w[1]], &values[kY][pixel * y[1]]);
      }
    }
    return values[written];
  }

  // Each pointer is to the first channel.
  void AddTap(float* x, float* w, float* y) const {
    const Sizes& sizes = tensors[kW].sizes;
    const int64_t depth = sizes[1];
    const int64_t in_group = sizes[0] / (tensors[kX].sizes[1] / depth);
    for (int64_t out = 0; out < sizes[0]; ++out, w += depth * sizes[2] * sizes[3]) {
      if (out > 0 && out % in_group == 0) x += depth;
      const float dy = y[out];
      if (written == kY) y[out] += std::transform_reduce(x, x + depth, w, 0.0F);
      for (int64_t i = 0; written == kX && i < depth; ++i) x[i] += dy * w[i];
      for (int64_t i = 0; written == kW && i < depth; ++i) w[i] += dy * x[i];
    }
  }

  Role written = kY;
  std::vector<Tensor> tensors;
  Sizes pad, stride, dilation;
};

std::vector<void*> Operations(const Descriptor& graph) {
  return graph.All<void*>(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR);
}

bool HasGemms(const std::vector<void*>& operations) {
  return std::any_of(operations.begin(), operations.end(), [](void* operation) {
    return Descriptor::At(operation).type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR;
  });
}

}  // namespace

std::function<void()> Interpret(const Descriptor& graph, const Descriptor* pack,
                                bool tensor_cores) {
  const std::vector<void*> operations = Operations(graph);
  if (HasGemms(operations)) return InterpretAttention(operations, pack);
  const Convolution convolution(Descriptor::Finalized(operations.at(0)), pack);
  Require(operations.size() == 1, "a graph that the stand-in lacks");
  return [=] { convolution.tensors[convolution.written].Write(convolution.Compute(tensor_cores)); };
}

bool IsGrouped(const Descriptor& graph) {
  const std::vector<void*> operations = Operations(graph);
  if (HasGemms(operations)) return false;
  const Convolution convolution(Descriptor::At(operations[0]), nullptr);
  return convolution.tensors[kW].sizes[1] < convolution.tensors[kX].sizes[1];
}

}  // namespace stand_in
