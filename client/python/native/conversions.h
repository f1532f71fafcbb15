#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <span>

#include "common/base/range.h"
#include "common/base/text.h"
#include "worker/runtime/comm/membership.h"

// Between Python's types and ours. Tensors come as DLPack capsules.

namespace ddp::python {

namespace py = pybind11;

using Run = std::pair<int64_t, int64_t>;  // A Range.

inline std::vector<Range> ToRanges(const std::vector<Run>& runs) {
  std::vector<Range> ranges(runs.size());
  std::ranges::transform(runs, ranges.begin(), [](Run run) {
    return Range{run.first, run.second};
  });
  return ranges;
}

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct PeerLostError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void Raise(const absl::Status& status) {
  if (runtime::IsPeerLost(status)) throw PeerLostError(Printable(status.message()));
  if (!status.ok()) throw Error(Printable(status.message()));
}

template <typename T>
T Raise(absl::StatusOr<T> result) {
  Raise(result.status());
  return *std::move(result);
}

inline absl::string_view View(const py::bytes& bytes) {
  return {PyBytes_AS_STRING(bytes.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

// The memory of a tensor without gaps, in whatever order its axes lie.
template <typename T>
std::span<T> MemoryOf(const py::capsule& capsule) {
  const auto* managed =
      static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (managed == nullptr) throw py::error_already_set();
  const DLTensor& tensor = managed->dl_tensor;
  int64_t count = 1;
  int64_t last = 0;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    count *= tensor.shape[axis];
    if (tensor.strides != nullptr) last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  const size_t size = tensor.dtype.bits / 8;
  const bool dense = count == 0 || tensor.strides == nullptr || last + 1 == count;
  const bool on_host =
      tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDAHost;
  if (!on_host || !dense || (sizeof(T) > 1 && (size != sizeof(T) || tensor.dtype.code != kDLFloat)))
    throw Error("a tensor is not dense, in host memory and of the expected type");
  return {reinterpret_cast<T*>(static_cast<char*>(tensor.data) + tensor.byte_offset),
          count * size / sizeof(T)};
}

}  // namespace ddp::python
