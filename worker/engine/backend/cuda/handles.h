#pragma once

#include <memory>
#include <type_traits>

#include "worker/engine/backend/cuda/errors.h"

// Owners of NVIDIA's handles. The creators take `Into(owner)`.

namespace ddp::engine::cuda {

template <auto kDestroy>
struct Destroyer {
  template <typename Handle>
  void operator()(Handle handle) const {
    kDestroy(handle);
  }
};

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

using DeviceMemory = Owned<void*, cudaFree>;
using PinnedMemory = Owned<void*, cudaFreeHost>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

// C++23's std::out_ptr.
template <typename Owner>
class Into {
 public:
  explicit Into(Owner& owner) : owner_(owner) {}
  ~Into() { owner_.reset(handle_); }

  operator typename Owner::pointer *() { return &handle_; }  // NOLINT(google-explicit-constructor)

 private:
  Owner& owner_;
  typename Owner::pointer handle_ = nullptr;
};

inline absl::Status CreateEvent(Event& event) {
  DDP_CUDA(cudaEventCreateWithFlags(Into(event), cudaEventDisableTiming));
  return absl::OkStatus();
}

}  // namespace ddp::engine::cuda
