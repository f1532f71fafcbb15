#pragma once

#include "worker/engine/backend/cuda/libraries/conv.h"
#include "worker/engine/backend/cuda/libraries/matmul.h"
#include "worker/engine/backend/cuda/lower/program_builder.h"

namespace ddp::engine::cuda {

// The graph keeps every tensor below 2^31 values.
inline int32_t Small(int64_t size) { return static_cast<int32_t>(size); }

// What plans the libraries' calls.
struct Planners {
  // Without one, matrix products and attention are left unplanned, and the program cannot run.
  bool has_gpu() const { return cublas != nullptr; }

  CudnnPlanner& cudnn;
  cublasLtHandle_t cublas;
};

// Other forms of a graph's values, which its nodes share. A form that ends up unread costs nothing.
struct Copies {
  std::map<ValueId, ValueId> narrow;
  std::map<ValueId, ValueId> padded;  // Matrices with their rows Pitch() apart.
};

// Rows that begin at multiples of 128 bytes. Otherwise a product runs several times slower.
inline int64_t Pitch(int64_t columns) {
  constexpr int64_t kFewestWorthPadding = 256;
  return columns % 8 == 0 || columns < kFewestWorthPadding ? columns : RoundUp(columns, 64);
}

// Adds one node's calls to a program. Calls outlive it, so they capture values, never `this`.
class NodeLowering {
 public:
  NodeLowering(ProgramBuilder& program, const Node& node, Planners planners, Copies& copies)
      : program_(program),
        graph_(program.graph()),
        node_(node),
        in_(node_.inputs),
        out_(node_.outputs),
        planners_(planners),
        copies_(copies) {}

  // With NVIDIA's libraries, in lower_products.cc.
  absl::Status Conv();
  absl::Status ConvInputGradient();
  absl::Status ConvWeightGradient();
  absl::Status MatMul();
  absl::Status Linear();
  absl::Status LinearInputGradient();
  absl::Status LinearWeightGradient();
  absl::Status Attention();

  // With generated kernels, in lower_fusions.cc.
  absl::Status Map();
  absl::Status Assemble();
  absl::Status Softmax();
  absl::Status SoftmaxGradient();
  absl::Status LayerNorm();
  absl::Status LayerNormGradient();
  absl::Status BatchNorm();
  absl::Status BatchNormGradient();

  // With hand-written kernels, in lower_kernels.cc.
  absl::Status Load();
  absl::Status Sum();
  absl::Status Resample();
  absl::Status Gather();
  absl::Status Scatter();
  absl::Status Integers();
  absl::Status TopK();
  absl::Status Pool();
  absl::Status PoolGradient();
  absl::Status CrossEntropy();

 private:
  int32_t Count(ValueId id) const { return Small(graph_.values[id].size); }
  bool IsNarrow(ValueId id) const { return graph_.values[id].narrow; }
  ValueId Scratch(int64_t floats) { return program_.AddScratch(floats); }
  ValueId Workspace(int64_t bytes) { return Scratch(DivideUp(bytes, sizeof(float))); }

  template <typename MakeArguments>
  void Kernel(const std::vector<ValueId>& reads, const std::vector<ValueId>& writes,
              MakeArguments make) {
    program_.AddCall(reads, writes, [make](const Frame& f) {
      return ToStatus(Launch(make(f), f.lane.stream), "a kernel launch");
    });
  }

  Access Viewed(ValueId id, Strided view) const { return {id, std::move(view), IsNarrow(id)}; }
  Access All(ValueId id) const { return Viewed(id, Strided::Contiguous({Count(id)})); }
  // One number for each of a fusion's columns, or for each of its rows.
  Access PerColumn(const Fusion& fusion, ValueId id, int64_t offset = 0) const;
  Access PerRow(const Fusion& fusion, ValueId id, int64_t offset = 0, int64_t stride = 1) const;

  // A BatchNorm's two halves.
  Term Normalized(Fusion& f, ValueId x, ValueId moments) const;
  Term Affine(Term x, ValueId scale, ValueId bias) const;

  void Fill(ValueId id, float number);
  void Copy(const Access& from, const Access& to);
  // Adds `fusion`, with sums of each term's columns. Returns a fusion, still to be added, that has
  // a row for each column, and in which `terms` have become the sums.
  std::unique_ptr<Fusion> WithColumnSums(Fusion& fusion, std::vector<Term>& terms);
  // Adds `fusion`, and stores those sums.
  void SumColumns(Fusion& fusion, std::vector<Term> terms, const std::vector<ValueId>& sums);
  void SumColumns(ValueId sums, const Access& matrix, int64_t columns);
  void SumInto(ValueId out, ValueId in, const Slab& slab);
  // out = staged + bias, and then a ReLU if asked. `area` elements in a row share a bias.
  void FinishInto(ValueId out, ValueId staged, ValueId bias = kNoValue, bool relu = false,
                  int64_t area = 1);

  // These are in operands.cc.
  bool narrow() const { return graph_.precision == Precision::kBf16; }
  // The value in the type that the libraries read.
  ValueId Operand(ValueId id);
  // Where they write it: the value itself, or room for FinishInto to read.
  ValueId Staging(ValueId id);
  void NarrowWeights();
  // A kMatMul's operand without gaps, and whether it is transposed.
  std::pair<ValueId, bool> Matrices(size_t input);
  // A matrix with its rows Pitch(columns) apart, as bfloat16 if `narrow`.
  ValueId Padded(ValueId id, int64_t columns, bool narrow);
  // Room for that, which Unpad then makes the value's.
  ValueId PaddedRoom(ValueId id, int64_t columns);
  void Unpad(ValueId id, ValueId padded, int64_t columns);
  Access Rows(ValueId padded, int64_t columns) const;

  absl::Status CallConv(ValueId input, ValueId weight, ValueId output);
  absl::Status CallMatmul(MatmulProblem problem, ValueId left, ValueId right, ValueId out,
                          ValueId bias = kNoValue, bool relu = false);

  ProgramBuilder& program_;
  const Graph& graph_;
  const Node& node_;
  const std::vector<ValueId>& in_;
  const std::vector<ValueId>& out_;
  Planners planners_;
  Copies& copies_;
};

}  // namespace ddp::engine::cuda
