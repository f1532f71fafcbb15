#pragma once

#include <memory>
#include <vector>

#include "common/shape.h"
#include "worker/cuda/errors.h"

namespace ddp::cuda {

// Builds and owns the descriptors of cuDNN's graph API. After the first failure its calls do
// nothing, and status() tells why.
class Descriptors {
 public:
  using Handle = cudnnBackendDescriptor_t;

  Descriptors() = default;
  Descriptors(const Descriptors&) = delete;
  ~Descriptors();

  const absl::Status& status() const { return status_; }
  // For after a failure that only rules out one candidate.
  void ForgetFailure() { status_ = absl::OkStatus(); }

  // Begins a descriptor. Set acts on the one begun last.
  Descriptors& New(cudnnBackendDescriptorType_t type);

  template <typename T>
  Descriptors& Set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                   const T& value) {
    return SetArray(name, type, 1, &value);
  }
  template <typename T>
  Descriptors& Set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                   const std::vector<T>& values) {
    return SetArray(name, type, std::ssize(values), values.data());
  }
  Descriptors& Link(cudnnBackendAttributeName_t name, Handle other) {
    return Set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, other);
  }

  Handle Finalize();

  // Fills `values`, which must have room for all, and cuts it to what there is.
  template <typename T>
  void Get(Handle from, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
           std::vector<T>& values) {
    values.resize(GetArray(from, name, type, std::ssize(values), values.data()));
  }

  // The descriptors that an attribute refers to. cuDNN copies them into empty ones of ours.
  std::vector<Handle> GetLinks(Handle from, cudnnBackendAttributeName_t name,
                               cudnnBackendDescriptorType_t type, int64_t most);

  int64_t CountLinks(Handle from, cudnnBackendAttributeName_t name) {
    return GetArray(from, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
  }

 private:
  Descriptors& SetArray(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                        int64_t count, const void* values);
  int64_t GetArray(Handle from, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                   int64_t room, void* values);

  absl::Status status_;
  std::vector<Handle> handles_;
};

// An operation graph with an engine chosen for it.
struct CudnnPlan {
  Descriptors::Handle plan = nullptr;
  int64_t workspace_bytes = 0;
};

// Takes the first engine in the heuristics' order that is deterministic, keeps the precision and
// fits a fixed workspace. Neither timing nor free memory has a say.
absl::StatusOr<CudnnPlan> ChooseEngine(Descriptors& descriptors, cudnnHandle_t handle,
                                       const std::vector<Descriptors::Handle>& operations,
                                       bool allow_tensor_cores);

}  // namespace ddp::cuda
