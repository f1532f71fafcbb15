// Convolutions and their epilogues, computed from cuDNN's descriptors alone.

#include <algorithm>
#include <array>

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
            CUDNN_DATA_BFLOAT16),
        is_virtual(source.All<char>(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN).at(0) != 0) {
    Require(sizes.size() == 4 && strides.size() == 4, "a tensor must have four dimensions");
    if (pack == nullptr || is_virtual) return;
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

  std::vector<float> Read(bool tensor_cores) const {
    std::vector<float> values(extent());
    for (int64_t i = 0; i < extent(); ++i) {
      values[i] =
          narrow ? FromBfloat16(static_cast<uint16_t*>(data)[i]) : static_cast<float*>(data)[i];
      if (tensor_cores) values[i] = ToTf32(values[i]);
    }
    return values;
  }

  void Write(const std::vector<float>& values) const {
    if (narrow) {
      std::transform(values.begin(), values.end(), static_cast<uint16_t*>(data), ToBfloat16);
    } else {
      std::copy(values.begin(), values.end(), static_cast<float*>(data));
    }
  }

  int64_t id;
  Sizes sizes, strides;
  bool narrow, is_virtual;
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
    const Sizes& w = tensors[kW].sizes;
    for (int64_t tap = 0; tap < w[0] * w[1] * w[2] * w[3]; ++tap) {
      AddTap(
          {tap / (w[1] * w[2] * w[3]), tap / (w[2] * w[3]) % w[1], tap / w[3] % w[2], tap % w[3]},
          values);
    }
    return values[written];
  }

  void AddTap(const std::array<int64_t, 4>& tap, std::vector<float>* values) const {
    const Tensor& x = tensors[kX];
    const Tensor& w = tensors[kW];
    const Tensor& y = tensors[kY];
    const int64_t channel = tap[0] / (w.sizes[0] / (x.sizes[1] / w.sizes[1])) * w.sizes[1] + tap[1];
    float& weight = values[kW][w.Index(tap[0], tap[1], tap[2], tap[3])];
    const int64_t shift = tap[3] * dilation[1] - pad[1];
    int64_t first = 0;
    int64_t end = y.sizes[3];
    while (first < end && first * stride[1] + shift < 0) ++first;
    while (first < end && (end - 1) * stride[1] + shift >= x.sizes[3]) --end;
    const int64_t x_step = stride[1] * x.strides[3];
    const int64_t y_step = y.strides[3];
    for (int64_t n = 0; n < y.sizes[0] && first < end; ++n) {
      for (int64_t p = 0; p < y.sizes[2]; ++p) {
        const int64_t row = p * stride[0] + tap[2] * dilation[0] - pad[0];
        if (row < 0 || row >= x.sizes[2]) continue;
        float* in = &values[kX][x.Index(n, channel, row, first * stride[1] + shift)];
        float* out = &values[kY][y.Index(n, tap[0], p, first)];
        float product = 0;
        for (int64_t q = 0; q < end - first && written == kY; ++q)
          out[q * y_step] += in[q * x_step] * weight;
        for (int64_t q = 0; q < end - first && written == kX; ++q)
          in[q * x_step] += out[q * y_step] * weight;
        for (int64_t q = 0; q < end - first && written == kW; ++q)
          product += in[q * x_step] * out[q * y_step];
        weight += product;
      }
    }
  }

  Role written = kY;
  std::vector<Tensor> tensors;
  Sizes pad, stride, dilation;
};

using Epilogue = std::function<void(std::vector<float>&)>;

Epilogue Pointwise(const Descriptor& operation, const Descriptor* pack, const Tensor& input) {
  Require(input.is_virtual &&
              Tensor(operation.Link(CUDNN_ATTR_OPERATION_POINTWISE_XDESC), pack).id == input.id,
          "an epilogue must take the previous operation's virtual output");
  const int mode = operation.Link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR)
                       .All<int>(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE)
                       .at(0);
  if (mode == CUDNN_POINTWISE_RELU_FWD) {
    return [](std::vector<float>& values) {
      for (float& value : values) value = std::max(value, 0.0F);
    };
  }
  const Tensor bias(operation.Link(CUDNN_ATTR_OPERATION_POINTWISE_BDESC), pack);
  Require(mode == CUDNN_POINTWISE_ADD && bias.sizes == Sizes{1, input.sizes[1], 1, 1},
          "an epilogue that the stand-in lacks");
  return [=](std::vector<float>& values) {
    const std::vector<float> added = bias.Read(false);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] += added[i / input.strides[1] % input.sizes[1]];
  };
}

std::vector<void*> Operations(const Descriptor& graph) {
  return graph.All<void*>(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR);
}

}  // namespace

std::function<void()> Interpret(const Descriptor& graph, const Descriptor* pack,
                                bool tensor_cores) {
  const std::vector<void*> operations = Operations(graph);
  const Convolution convolution(Descriptor::Finalized(operations.at(0)), pack);
  Tensor result = convolution.tensors[convolution.written];
  std::vector<Epilogue> epilogues;
  for (size_t i = 1; i < operations.size(); ++i) {
    const Descriptor& operation = Descriptor::Finalized(operations[i]);
    epilogues.push_back(Pointwise(operation, pack, result));
    result = Tensor(operation.Link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC), pack);
  }
  Require(!result.is_virtual, "a graph's result is virtual");
  return [=] {
    std::vector<float> values = convolution.Compute(tensor_cores);
    for (const Epilogue& epilogue : epilogues) epilogue(values);
    result.Write(values);
  };
}

int64_t FusedChannels(const Descriptor& graph) {
  const std::vector<void*> operations = Operations(graph);
  return operations.size() == 1
             ? 0
             : Convolution(Descriptor::At(operations[0]), nullptr).tensors[kY].sizes[1];
}

}  // namespace stand_in
