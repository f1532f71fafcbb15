#pragma once

#include "worker/cuda/matmul.h"
#include "worker/cuda/program.h"

namespace ddp::cuda {

// The graph keeps every tensor below 2^31 values.
inline int32_t Small(int64_t size) { return static_cast<int32_t>(size); }

// Adds one node's calls to a program. Calls outlive it, so they capture values, never `this`.
class NodeLowering {
 public:
  NodeLowering(CudaProgram& program, size_t index, cudnnHandle_t cudnn, cublasLtHandle_t cublas)
      : program_(program),
        graph_(program.graph()),
        index_(index),
        node_(graph_.nodes[index]),
        in_(node_.inputs),
        out_(node_.outputs),
        cudnn_(cudnn),
        cublas_(cublas) {}

  // With NVIDIA's libraries.
  absl::Status Conv();
  absl::Status ConvInputGradient();
  absl::Status ConvWeightGradient();
  absl::Status MatMul();
  absl::Status Linear();
  absl::Status LinearInputGradient();
  absl::Status LinearWeightGradient();

  // With our own kernels.
  absl::Status Load();
  absl::Status Map();
  absl::Status Assemble();
  absl::Status Sum();
  absl::Status Resample();
  absl::Status Gather();
  absl::Status Scatter();
  absl::Status Pool();
  absl::Status PoolGradient();
  absl::Status Softmax();
  absl::Status LayerNorm();
  absl::Status LayerNormGradient();
  absl::Status BatchNorm();
  absl::Status BatchNormGradient();
  absl::Status CrossEntropy();

 private:
  int32_t Count(ValueId id) const { return Small(graph_.values[id].size); }
  ValueId Scratch(int64_t floats) {
    return program_.AddScratch(index_, floats * int64_t{sizeof(float)});
  }

  template <typename MakeArguments>
  void Kernel(MakeArguments make) {
    program_.AddCall(index_, [make](const Frame& f) {
      return ToStatus(Launch(make(f), f.lane.stream), "a kernel launch");
    });
  }

  void MapInto(const std::vector<ValueId>& outputs, const Formula& formula);
  void Clear(ValueId id);
  void Place(ValueId from, const Strided& source, ValueId to, const Strided& target, bool adds);
  void SumInto(ValueId out, ValueId in, const Slab& slab);
  using MakeNorm = std::function<Norm(const Frame&)>;
  MakeNorm NormOf(ValueId x, ValueId dy, ValueId scale, ValueId bias, ValueId moments,
                  ValueId out) const;
  // Returns both rows of sums, and copies them to `first` and `second`, unless those are kNoValue.
  ValueId SumColumns(const MakeNorm& norm, ValueId first, ValueId second);

  bool narrow() const { return graph_.precision == Precision::kBf16; }
  // Where a library reads or writes `id`: the value itself, or room for it in bfloat16.
  ValueId Staging(ValueId id);
  ValueId Operand(ValueId id);
  // A kMatMul's operand without gaps, and whether it is transposed.
  std::pair<ValueId, bool> Matrices(size_t input);
  void FinishInto(ValueId out, ValueId staged, ValueId bias = kNoValue, bool relu = false,
                  int64_t area = 1);
  absl::Status CallConv(ValueId input, ValueId weight, ValueId bias, ValueId output, bool relu);
  absl::Status CallMatmul(MatmulProblem problem, ValueId left, ValueId right,
                          ValueId bias = kNoValue, bool relu = false);

  CudaProgram& program_;
  const Graph& graph_;
  size_t index_;
  const Node& node_;
  const std::vector<ValueId>& in_;
  const std::vector<ValueId>& out_;
  cudnnHandle_t cudnn_;
  cublasLtHandle_t cublas_;
};

}  // namespace ddp::cuda
