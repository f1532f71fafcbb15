#pragma once

#include <vector>

#include "common/base/shape.h"
#include "worker/engine/backend/cuda/errors.h"

namespace ddp::engine::cuda {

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
  // What Finalize last got from cuDNN.
  cudnnStatus_t verdict() const { return verdict_; }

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

  int64_t GetNumber(Handle from, cudnnBackendAttributeName_t name) {
    int64_t number = 0;
    GetArray(from, name, CUDNN_TYPE_INT64, 1, &number);
    return number;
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
  cudnnStatus_t verdict_ = CUDNN_STATUS_SUCCESS;
  std::vector<Handle> handles_;
};

}  // namespace ddp::engine::cuda
