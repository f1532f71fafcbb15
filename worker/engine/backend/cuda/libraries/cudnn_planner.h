#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "worker/engine/backend/cuda/libraries/cudnn_graph.h"

namespace ddp::engine::cuda {

struct CudnnProblem {
  std::string description;  // Equal descriptions mean equal problems.
  bool allows_tensor_cores = false;
  int64_t extra_workspace = 0;  // The bytes that it may use beyond a fixed 256 MiB.
  std::function<std::vector<Descriptors::Handle>(Descriptors&)> operations;
};

// An operation graph with an engine chosen for it.
struct CudnnPlan {
  // `tensors` are by their unique ids.
  absl::Status Run(cudnnHandle_t handle, const std::map<int64_t, void*>& tensors,
                   void* workspace) const;

  std::string engine;        // Its number and its knobs, which together fix the kernels.
  bool last_resort = false;  // The heuristics proper had nothing to offer.
  int64_t workspace_bytes = 0;
  Descriptors descriptors;
  Descriptors::Handle plan = nullptr;
};

// Plans each problem once. It takes the first engine in the heuristics' order that is
// deterministic, keeps the precision and fits the workspace. Neither timing nor free memory has a
// say, and an engine that this host cannot build is an error, not a reason to take the next.
class CudnnPlanner {
 public:
  explicit CudnnPlanner(cudnnHandle_t handle) : handle_(handle) {}
  // For a GPU that is only described, in cuDNN's JSON. These plans cannot run. Without a
  // driver, cuDNN offers no engine that is compiled at run time.
  static absl::StatusOr<std::unique_ptr<CudnnPlanner>> ForDescription(const std::string& json);

  // The plan lives as long as the planner. The error is kUnimplemented if cuDNN refuses.
  absl::StatusOr<const CudnnPlan*> Plan(const CudnnProblem& problem);

  // By the problems' descriptions.
  std::map<std::string, std::string> Engines() const;

 private:
  absl::Status Choose(const CudnnProblem& problem, CudnnPlan& plan) const;
  std::vector<Descriptors::Handle> Candidates(Descriptors& descriptors, Descriptors::Handle graph,
                                              cudnnBackendHeurMode_t mode) const;
  Descriptors::Handle Build(Descriptors& descriptors, Descriptors::Handle configuration) const;

  cudnnHandle_t handle_;
  Descriptors own_;
  Descriptors::Handle described_ = nullptr;  // Without a handle.
  std::map<std::string, std::unique_ptr<CudnnPlan>> plans_;
};

}  // namespace ddp::engine::cuda
