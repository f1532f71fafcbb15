// Graphs of matrix products, pointwise operations, reductions, reshapes and random numbers,
// computed one operation at a time from cuDNN's descriptors. They must keep the limits of its
// attention engines.

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "tests/cuda_stand_in/cudnn_descriptor.h"

namespace stand_in {
namespace {

using Sizes = std::vector<int64_t>;
using Index = std::array<int64_t, 4>;
using Floats = std::vector<float>;

// In row-major order.
template <typename Visit>
void ForEach(const Sizes& sizes, Visit visit) {
  for (Index i = {}; i[0] < sizes[0]; ++i[0]) {
    for (i[1] = 0; i[1] < sizes[1]; ++i[1]) {
      for (i[2] = 0; i[2] < sizes[2]; ++i[2]) {
        for (i[3] = 0; i[3] < sizes[3]; ++i[3]) visit(i);
      }
    }
  }
}

Sizes Flipped(const Sizes& sizes) { return {sizes[0], sizes[1], sizes[3], sizes[2]}; }

struct Tensor {
  enum Role { kPlain, kBias, kInteger };

  Tensor(const Descriptor& source, const Descriptor* pack, Role role = kPlain)
      : id(source.Ints(CUDNN_ATTR_TENSOR_UNIQUE_ID).at(0)),
        sizes(source.Ints(CUDNN_ATTR_TENSOR_DIMENSIONS)),
        strides(source.Ints(CUDNN_ATTR_TENSOR_STRIDES)),
        narrow(source.All<int>(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE).at(0) ==
               CUDNN_DATA_BFLOAT16),
        is_virtual(source.All<char>(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN).at(0) != 0) {
    Require(sizes.size() == 4 && strides.size() == 4, "a tensor must have four dimensions");
    if (narrow && !is_virtual) role == kBias ? CheckBias() : CheckHeads();
    Require((source.All<int>(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE).at(0) ==
             CUDNN_DATA_INT64) == (role == kInteger),
            "only a seed and its offset are 64-bit integers");
    if (pack == nullptr || is_virtual) return;
    const Sizes ids = pack->Ints(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    const auto found = std::find(ids.begin(), ids.end(), id);
    Require(found != ids.end(), "the variant pack lacks a tensor");
    void* const pointer =
        pack->All<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR)
            .at(found - ids.begin());
    if (source.All<char>(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN).at(0) != 0) {
      Require(KindOf(pointer, sizeof(float)) == Memory::kHost, "a value must be on the host");
      number = *static_cast<float*>(pointer);
      return;
    }
    data = pointer;
    const int64_t extent = Place({sizes[0] - 1, sizes[1] - 1, sizes[2] - 1, sizes[3] - 1}) + 1;
    RequireDevice(data,
                  extent * (narrow             ? 2
                            : role == kInteger ? 8
                                               : 4),
                  "a cuDNN tensor", source.Ints(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT).at(0));
  }

  void CheckHeads() const {
    const int inner = strides[3] == 1 ? 3 : 2;
    Require(strides[inner] == 1 && sizes[inner] % 8 == 0 && sizes[inner] <= 128,
            "a head must have no gaps, and a size that is a multiple of 8 up to 128");
    for (const int axis : {0, 1, 5 - inner})
      Require(strides[axis] > 0 && strides[axis] % 8 == 0, "attention's rows must be aligned");
  }

  void CheckBias() const {
    Require(strides[3] == 1 && (strides[0] | strides[1] | strides[2]) % 8 == 0,
            "a bias must have aligned rows");
  }

  int64_t Place(const Index& i) const {
    return i[0] * strides[0] + i[1] * strides[1] + i[2] * strides[2] + i[3] * strides[3];
  }

  // Among its values in row-major order. An axis of size 1 is broadcast.
  int64_t Rank(const Index& i) const {
    int64_t rank = 0;
    for (int axis = 0; axis < 4; ++axis)
      rank = rank * sizes[axis] + (sizes[axis] > 1 ? i[axis] : 0);
    return rank;
  }

  Floats Read() const {
    if (data == nullptr) return {number};
    Floats values;
    ForEach(sizes, [&](const Index& i) {
      values.push_back(narrow ? FromBfloat16(static_cast<uint16_t*>(data)[Place(i)])
                              : static_cast<float*>(data)[Place(i)]);
    });
    return values;
  }

  void Write(const Floats& values) const {
    ForEach(sizes, [&](const Index& i) {
      if (narrow) {
        static_cast<uint16_t*>(data)[Place(i)] = ToBfloat16(values[Rank(i)]);
      } else {
        static_cast<float*>(data)[Place(i)] = values[Rank(i)];
      }
    });
  }

  int64_t id;
  Sizes sizes, strides;
  bool narrow, is_virtual;
  void* data = nullptr;
  float number = 0;  // If it is passed by value.
};

// Gives one element of an operation's result, from the values of its operands.
using Element = std::function<float(const std::vector<const Floats*>&, const Index&)>;

struct Operation {
  std::vector<Tensor> operands;
  Tensor result;
  Element element;
};

float Rounded(float value) { return FromBfloat16(ToBfloat16(value)); }

Operation Gemm(const Descriptor& source, const Descriptor* pack) {
  const Tensor a(source.Link(CUDNN_ATTR_OPERATION_MATMUL_ADESC), pack);
  const Tensor b(source.Link(CUDNN_ATTR_OPERATION_MATMUL_BDESC), pack);
  const Tensor c(source.Link(CUDNN_ATTR_OPERATION_MATMUL_CDESC), pack);
  const int64_t group = a.sizes[1] / b.sizes[1];
  Require(a.sizes[1] % b.sizes[1] == 0 &&
              b.sizes == Sizes{a.sizes[0], b.sizes[1], a.sizes[3], c.sizes[3]} &&
              c.sizes == Sizes{a.sizes[0], a.sizes[1], a.sizes[2], b.sizes[3]},
          "a product's shapes do not fit");
  Require(c.is_virtual || c.narrow, "attention's results must be bfloat16");
  return {{a, b}, c, [=](const auto& in, const Index& i) {
            const float* row = &(*in[0])[a.Rank({i[0], i[1], i[2], 0})];
            const float* column = &(*in[1])[b.Rank({i[0], i[1] / group, 0, i[3]})];
            float sum = 0;
            for (int64_t k = 0; k < a.sizes[3]; ++k)
              sum += (a.narrow ? row[k] : Rounded(row[k])) * column[k * b.sizes[3]];
            return sum;
          }};
}

float Apply(int mode, float x, float b, float t) {
  // clang-format off
  switch (mode) {
    case CUDNN_POINTWISE_ADD: return x + b;
    case CUDNN_POINTWISE_SUB: return x - b;
    case CUDNN_POINTWISE_MUL: return x * b;
    case CUDNN_POINTWISE_DIV: return x / b;
    case CUDNN_POINTWISE_EXP: return std::exp(x);
    case CUDNN_POINTWISE_LOG: return std::log(x);
    case CUDNN_POINTWISE_CMP_GE: return x >= b ? 1 : 0;
    case CUDNN_POINTWISE_BINARY_SELECT: return t != 0 ? x : b;
    default: Require(false, "a pointwise mode that the stand-in lacks"); return 0;
  }
  // clang-format on
}

Operation Pointwise(const Descriptor& source, const Descriptor* pack) {
  const Descriptor& function = source.Link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
  const int mode = function.All<int>(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE).at(0);
  const Tensor y(source.Link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC), pack);
  std::vector<Tensor> operands;
  for (const auto name :
       {CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
        CUDNN_ATTR_OPERATION_POINTWISE_TDESC}) {
    if (!source.attributes.contains(name)) break;
    const Sizes& sizes =
        operands
            .emplace_back(source.Link(name), pack,
                          mode == CUDNN_POINTWISE_ADD ? Tensor::kBias : Tensor::kPlain)
            .sizes;
    for (int axis = 0; axis < 4; ++axis)
      Require(sizes[axis] == y.sizes[axis] || sizes[axis] == 1, "pointwise shapes do not fit");
  }
  if (mode == CUDNN_POINTWISE_GEN_INDEX) {
    const int64_t axis = function.Ints(CUDNN_ATTR_POINTWISE_AXIS).at(0);
    return {operands, y,
            [=](const auto&, const Index& i) { return static_cast<float>(i.at(axis)); }};
  }
  return {operands, y, [=](const auto& in, const Index& i) {
            float x[3] = {};
            for (size_t k = 0; k < in.size(); ++k) x[k] = (*in[k])[operands[k].Rank(i)];
            return Apply(mode, x[0], x[1], x[2]);
          }};
}

Operation Reduction(const Descriptor& source, const Descriptor* pack) {
  const Tensor x(source.Link(CUDNN_ATTR_OPERATION_REDUCTION_XDESC), pack);
  const Tensor y(source.Link(CUDNN_ATTR_OPERATION_REDUCTION_YDESC), pack);
  const int how = source.Link(CUDNN_ATTR_OPERATION_REDUCTION_DESC)
                      .All<int>(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE)
                      .at(0);
  if (const int64_t group = x.sizes[1] / y.sizes[1]; group > 1) {
    Require(how == CUDNN_REDUCE_TENSOR_ADD &&
                x.sizes == Sizes{y.sizes[0], group * y.sizes[1], y.sizes[2], y.sizes[3]},
            "a sum over heads must take whole groups");
    return {{x}, y, [=](const auto& in, const Index& i) {
              float sum = 0;
              for (int64_t head = 0; head < group; ++head)
                sum += (*in[0])[x.Rank({i[0], i[1] * group + head, i[2], i[3]})];
              return sum;
            }};
  }
  Require(y.sizes == Sizes{x.sizes[0], x.sizes[1], x.sizes[2], 1} &&
              (how == CUDNN_REDUCE_TENSOR_ADD || how == CUDNN_REDUCE_TENSOR_MAX),
          "a reduction that the stand-in lacks");
  return {{x}, y, [=](const auto& in, const Index& i) {
            const float* row = &(*in[0])[x.Rank(i)];
            return how == CUDNN_REDUCE_TENSOR_ADD ? std::accumulate(row, row + x.sizes[3], 0.0F)
                                                  : *std::max_element(row, row + x.sizes[3]);
          }};
}

Operation Reshape(const Descriptor& source, const Descriptor* pack) {
  const Tensor x(source.Link(CUDNN_ATTR_OPERATION_RESHAPE_XDESC), pack);
  const Tensor y(source.Link(CUDNN_ATTR_OPERATION_RESHAPE_YDESC), pack);
  Require(y.sizes == Flipped(x.sizes) && y.strides == Flipped(x.strides),
          "a reshape in attention must transpose its matrices");
  return {{x}, y, [=](const auto& in, const Index& i) {
            return (*in[0])[x.Rank({i[0], i[1], i[3], i[2]})];
          }};
}

// The seed is read when the work runs, as the real kernels read it.
Operation Bernoulli(const Descriptor& source, const Descriptor* pack) {
  const Tensor seed(source.Link(CUDNN_ATTR_OPERATION_RNG_SEED), pack, Tensor::kInteger);
  const Tensor offset(source.Link(CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC), pack, Tensor::kInteger);
  const Tensor y(source.Link(CUDNN_ATTR_OPERATION_RNG_YDESC), pack);
  std::bernoulli_distribution keeps(
      source.Link(CUDNN_ATTR_OPERATION_RNG_DESC)
          .All<double>(CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY, CUDNN_TYPE_DOUBLE)
          .at(0));
  return {
      {}, y, [=, random = std::mt19937_64()](const auto&, const Index& i) mutable {
        if (y.Rank(i) == 0)
          random.seed(*static_cast<uint64_t*>(seed.data) + *static_cast<uint64_t*>(offset.data));
        return keeps(random) ? 1.0F : 0.0F;
      }};
}

Operation OperationOf(const Descriptor& source, const Descriptor* pack) {
  if (source.type == CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR) return Bernoulli(source, pack);
  if (source.type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR) return Gemm(source, pack);
  if (source.type == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR) return Reduction(source, pack);
  if (source.type == CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR) return Reshape(source, pack);
  return Pointwise(source, pack);
}

void Compute(const std::vector<Operation>& operations) {
  std::map<int64_t, Floats> values;
  for (const Operation& operation : operations) {
    std::vector<const Floats*> operands;
    for (const Tensor& operand : operation.operands) {
      if (!values.contains(operand.id)) values[operand.id] = operand.Read();
      operands.push_back(&values[operand.id]);
    }
    const Tensor& result = operation.result;
    Floats& written = values[result.id];
    ForEach(result.sizes, [&](const Index& i) {
      const float value = operation.element(operands, i);
      written.push_back(result.narrow ? Rounded(value) : value);
    });
    if (!result.is_virtual) result.Write(written);
  }
}

}  // namespace

std::function<void()> InterpretAttention(const std::vector<void*>& operations,
                                         const Descriptor* pack) {
  std::vector<Operation> steps;
  std::set<int64_t> written;
  for (void* handle : operations) {
    const Operation& step = steps.emplace_back(OperationOf(Descriptor::Finalized(handle), pack));
    for (const Tensor& operand : step.operands)
      Require(!operand.is_virtual || written.contains(operand.id),
              "a virtual tensor has no writer");
    Require(written.insert(step.result.id).second, "a tensor has two writers");
  }
  return [steps] { Compute(steps); };
}

}  // namespace stand_in
