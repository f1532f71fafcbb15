#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "worker/graph/graph.h"

// The wide layers' kernels, from oneDNN 2.x or 3.x. They report errors by exception.

namespace ddp::cpu {

// oneDNN splits sums by its thread count. Call this on every thread that creates or runs a kernel.
void UseOneThreadInOneDnn();

// The version and instruction set that decide its results.
std::string OneDnnFingerprint();

struct MatrixOperand {
  const float* data;
  bool transposed;
};

// out[rows][columns] = left[rows][depth] times right[depth][columns].
void MatrixProduct(MatrixOperand left, MatrixOperand right, int64_t rows, int64_t columns,
                   int64_t depth, float* out);

// kConv or one of its gradients, on tensors in ONNX's layout. Threads may run it at once.
class OneDnnConv {
 public:
  OneDnnConv(Op op, const Window& window, int64_t samples, bool has_bias);

  int64_t scratch_floats() const;

  // Each pointer is the forward pass's tensor of that name, or its gradient.
  void Run(float* input, float* weight, float* bias, float* output, float* scratch) const;

 private:
  struct Plan;
  std::shared_ptr<const Plan> plan_;
};

}  // namespace ddp::cpu
