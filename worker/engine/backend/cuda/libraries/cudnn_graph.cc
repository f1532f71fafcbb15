#include "worker/engine/backend/cuda/libraries/cudnn_graph.h"

#include <algorithm>

namespace ddp::engine::cuda {

Descriptors::~Descriptors() {
  std::for_each(handles_.rbegin(), handles_.rend(), cudnnBackendDestroyDescriptor);
}

Descriptors& Descriptors::New(cudnnBackendDescriptorType_t type) {
  Handle handle = nullptr;
  if (status_.ok())
    status_ = ToStatus(cudnnBackendCreateDescriptor(type, &handle), "cudnnBackendCreateDescriptor");
  if (status_.ok()) handles_.push_back(handle);
  return *this;
}

Descriptors& Descriptors::SetArray(cudnnBackendAttributeName_t name,
                                   cudnnBackendAttributeType_t type, int64_t count,
                                   const void* values) {
  if (!status_.ok()) return *this;
  status_ = ToStatus(cudnnBackendSetAttribute(handles_.back(), name, type, count, values),
                     absl::StrCat("setting cuDNN's attribute ", name));
  return *this;
}

Descriptors::Handle Descriptors::Finalize() {
  if (status_.ok())
    status_ = ToStatus(verdict_ = cudnnBackendFinalize(handles_.back()), "cudnnBackendFinalize");
  return status_.ok() ? handles_.back() : nullptr;
}

int64_t Descriptors::GetArray(Handle from, cudnnBackendAttributeName_t name,
                              cudnnBackendAttributeType_t type, int64_t room, void* values) {
  if (!status_.ok()) return 0;
  int64_t count = 0;
  status_ = ToStatus(cudnnBackendGetAttribute(from, name, type, room, &count, values),
                     absl::StrCat("reading cuDNN's attribute ", name));
  if (!status_.ok()) return 0;
  return values == nullptr ? count : std::min(count, room);
}

std::vector<Descriptors::Handle> Descriptors::GetLinks(Handle from,
                                                       cudnnBackendAttributeName_t name,
                                                       cudnnBackendDescriptorType_t type,
                                                       int64_t most) {
  std::vector<Handle> links;
  for (int64_t i = 0; i < most && New(type).status_.ok(); ++i) links.push_back(handles_.back());
  if (!links.empty()) Get(from, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, links);
  return links;
}

}  // namespace ddp::engine::cuda
