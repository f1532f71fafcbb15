#pragma once

#include <optional>

#include "worker/engine/graph/tensor.h"

// The operations that have kernels of their own. They take ONNX's order of axes, whatever the
// layout in memory, and check the shapes.
namespace ddp::engine {

using MaybeTensor = std::optional<Tensor>;

// A field of the micro-batch's samples.
Tensor Load(Graph& graph, int field, Shape sample_shape, Element type);

// NumPy's matmul.
Tensor MatMul(Graph& graph, const Tensor& a, const Tensor& b);

// Whether a convolution with this weight has too few channels to fill a vector with.
bool IsNarrow(const Shape& weight, int64_t groups);
inline const Shape kChannelsLast = {0, 2, 3, 1};

// On tensors with four axes.
Tensor Conv(Graph& graph, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
            int64_t groups, const Axis& rows, const Axis& columns);
// The axes are those of the convolution that it undoes.
Tensor ConvTranspose(Graph& graph, const Tensor& x, const Tensor& weight, int64_t groups,
                     const Axis& rows, const Axis& columns);
Tensor MaxPool(Graph& graph, const Tensor& x, const Axis& rows, const Axis& columns);

Tensor Softmax(Graph& graph, const Tensor& x, int64_t axis, bool logarithm);
// Over the axes from `first_axis` on.
Tensor LayerNorm(Graph& graph, const Tensor& x, int64_t first_axis, const MaybeTensor& scale,
                 const MaybeTensor& bias, NormOptions options);
// With the statistics of this micro-batch. `per_channel` is scale, bias, running mean and variance.
Tensor BatchNorm(Graph& graph, const Tensor& x, const std::vector<Tensor>& per_channel,
                 NormOptions options);

// [channels] as [channels, 1, ...], to broadcast over a tensor with `rank` axes.
Tensor PerChannel(const Tensor& x, int64_t rank);

}  // namespace ddp::engine
