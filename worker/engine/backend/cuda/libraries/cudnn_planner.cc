#include "worker/engine/backend/cuda/libraries/cudnn_planner.h"

#include <algorithm>

namespace ddp::engine::cuda {
namespace {

using Handle = Descriptors::Handle;

constexpr int64_t kWorkspace = int64_t{256} << 20;

bool KeepsTheMath(Descriptors& descriptors, Handle engine, bool allows_tensor_cores) {
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  descriptors.Get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, notes);
  return descriptors.status().ok() && std::ranges::none_of(notes, [&](auto note) {
           // On float32 data, tensor cores mean TF32.
           return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC ||
                  note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
                  note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
                  (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && !allows_tensor_cores);
         });
}

// As cuDNN's logs write it: eng28_k2=3_k13=0.
std::string NameOf(Descriptors& descriptors, Handle engine, Handle configuration) {
  std::map<int, int64_t> knobs;
  for (const Handle knob :
       descriptors.GetLinks(configuration, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                            CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, CUDNN_KNOB_TYPE_COUNTS)) {
    std::vector<cudnnBackendKnobType_t> types(1);
    descriptors.Get(knob, CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, types);
    for (const int type : types)
      knobs[type] = descriptors.GetNumber(knob, CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE);
  }
  std::string name =
      absl::StrCat("eng", descriptors.GetNumber(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX));
  for (const auto& [type, value] : knobs) absl::StrAppend(&name, "_k", type, "=", value);
  return name;
}

// Another host with the same fingerprint would not have failed so.
bool IsThisHostsFault(cudnnStatus_t verdict) {
  constexpr cudnnStatus_t kFaults[] = {CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH,
                                       CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED,
                                       CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE,
                                       CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING,
                                       CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED,
                                       CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED,
                                       CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED};
  return std::ranges::count(kFaults, verdict) > 0 ||
         CUDNN_STATUS_CATEGORY(verdict) == CUDNN_STATUS_EXECUTION_FAILED;
}

}  // namespace

absl::Status CudnnPlan::Run(cudnnHandle_t handle, const std::map<int64_t, void*>& tensors,
                            void* workspace) const {
  std::vector<int64_t> ids;
  std::vector<void*> pointers;
  for (const auto& [id, pointer] : tensors) {
    ids.push_back(id);
    pointers.push_back(pointer);
  }
  Descriptors call;
  const Handle pack = call.New(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                          .Set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers)
                          .Set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, ids)
                          .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
                          .Finalize();
  DDP_RETURN_IF_ERROR(call.status());
  DDP_CUDA(cudnnBackendExecute(handle, plan, pack));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<CudnnPlanner>> CudnnPlanner::ForDescription(
    const std::string& json) {
  auto planner = std::make_unique<CudnnPlanner>(nullptr);
  planner->described_ = planner->own_.New(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
                            .Set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                                 std::vector(json.c_str(), json.c_str() + json.size() + 1))
                            .Finalize();
  DDP_RETURN_IF_ERROR(planner->own_.status());
  return planner;
}

absl::StatusOr<const CudnnPlan*> CudnnPlanner::Plan(const CudnnProblem& problem) {
  if (!plans_.contains(problem.description)) {
    auto plan = std::make_unique<CudnnPlan>();
    DDP_RETURN_IF_ERROR(Choose(problem, *plan));
    plans_[problem.description] = std::move(plan);
  }
  return plans_.at(problem.description).get();
}

std::map<std::string, std::string> CudnnPlanner::Engines() const {
  std::map<std::string, std::string> engines;
  for (const auto& [description, plan] : plans_) engines[description] = plan->engine;
  return engines;
}

absl::Status CudnnPlanner::Choose(const CudnnProblem& problem, CudnnPlan& plan) const {
  Descriptors& descriptors = plan.descriptors;
  const std::vector<Handle> operations = problem.operations(descriptors);
  descriptors.New(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .Set(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, operations);
  if (handle_ != nullptr)
    descriptors.Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle_);
  const Handle graph = descriptors.Finalize();
  if (graph == nullptr && !IsThisHostsFault(descriptors.verdict()))
    return absl::UnimplementedError(descriptors.status().message());
  DDP_RETURN_IF_ERROR(descriptors.status());

  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    descriptors.ForgetFailure();
    const std::vector<Handle> candidates = Candidates(descriptors, graph, mode);
    if (IsThisHostsFault(descriptors.verdict())) return descriptors.status();
    for (const Handle configuration : candidates) {
      descriptors.ForgetFailure();
      const auto engine = descriptors.GetLinks(configuration, CUDNN_ATTR_ENGINECFG_ENGINE,
                                               CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1);
      if (engine.empty() || !KeepsTheMath(descriptors, engine[0], problem.allows_tensor_cores))
        continue;
      plan.engine = NameOf(descriptors, engine[0], configuration);
      plan.last_resort = mode == CUDNN_HEUR_MODE_FALLBACK;
      DDP_RETURN_IF_ERROR(descriptors.status());
      // Heuristics may offer an engine that then declines the problem.
      plan.plan = Build(descriptors, configuration);
      // This host's driver need not take code for a GPU that is only described.
      if (handle_ != nullptr && IsThisHostsFault(descriptors.verdict())) {
        return absl::InternalError(
            absl::StrCat("cuDNN cannot build its engine ", plan.engine,
                         " on this host, and another would give "
                         "other bits. Check that cuDNN and NVRTC are whole: ",
                         descriptors.status().message()));
      }
      plan.workspace_bytes =
          descriptors.GetNumber(plan.plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
      if (descriptors.status().ok() && plan.workspace_bytes <= kWorkspace + problem.extra_workspace)
        return absl::OkStatus();
    }
  }
  return absl::UnimplementedError("cuDNN has no deterministic engine for it at this precision.");
}

std::vector<Handle> CudnnPlanner::Candidates(Descriptors& descriptors, Handle graph,
                                             cudnnBackendHeurMode_t mode) const {
  descriptors.New(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
      .Link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
  if (handle_ == nullptr) descriptors.Link(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, described_);
  const Handle heuristic = descriptors.Finalize();
  return descriptors.GetLinks(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                              CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                              descriptors.CountLinks(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS));
}

Handle CudnnPlanner::Build(Descriptors& descriptors, Handle configuration) const {
  descriptors.New(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
      .Link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration);
  handle_ == nullptr
      ? descriptors.Link(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, described_)
      : descriptors.Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle_);
  return descriptors.Finalize();
}

}  // namespace ddp::engine::cuda
