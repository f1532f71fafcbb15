#include "worker/cuda/cudnn_graph.h"

#include <algorithm>
#include <optional>

namespace ddp::cuda {
namespace {

constexpr int64_t kLargestWorkspace = int64_t{256} << 20;

bool IsAcceptable(Descriptors& descriptors, Descriptors::Handle configuration,
                  bool allow_tensor_cores) {
  const auto engine = descriptors.GetLinks(configuration, CUDNN_ATTR_ENGINECFG_ENGINE,
                                           CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1);
  if (engine.empty()) return false;
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  descriptors.Get(engine[0], CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, notes);
  return descriptors.status().ok() && std::none_of(notes.begin(), notes.end(), [&](auto note) {
           // On float32 data, tensor cores mean TF32.
           return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC ||
                  note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
                  note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
                  (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && !allow_tensor_cores);
         });
}

// Heuristics may offer an engine that then declines the problem.
std::optional<CudnnPlan> TryPlan(Descriptors& descriptors, cudnnHandle_t handle,
                                 Descriptors::Handle configuration) {
  const Descriptors::Handle plan =
      descriptors.New(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
          .Link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
          .Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
          .Finalize();
  std::vector<int64_t> bytes(1);
  descriptors.Get(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, bytes);
  if (bytes.empty() || bytes[0] > kLargestWorkspace) return std::nullopt;
  return CudnnPlan{plan, bytes[0]};
}

}  // namespace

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
    status_ = ToStatus(cudnnBackendFinalize(handles_.back()), "cudnnBackendFinalize");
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

absl::StatusOr<CudnnPlan> ChooseEngine(Descriptors& descriptors, cudnnHandle_t handle,
                                       const std::vector<Descriptors::Handle>& operations,
                                       bool allow_tensor_cores) {
  const Descriptors::Handle graph =
      descriptors.New(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
          .Set(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, operations)
          .Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
          .Finalize();
  DDP_RETURN_IF_ERROR(descriptors.status());
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    descriptors.ForgetFailure();
    const Descriptors::Handle heuristic =
        descriptors.New(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
            .Link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
            .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
            .Finalize();
    const int64_t count = descriptors.CountLinks(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS);
    for (const Descriptors::Handle configuration : descriptors.GetLinks(
             heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count)) {
      descriptors.ForgetFailure();
      if (!IsAcceptable(descriptors, configuration, allow_tensor_cores)) continue;
      if (const auto plan = TryPlan(descriptors, handle, configuration)) return *plan;
    }
  }
  return absl::UnimplementedError("cuDNN has no deterministic engine for it at this precision.");
}

}  // namespace ddp::cuda
