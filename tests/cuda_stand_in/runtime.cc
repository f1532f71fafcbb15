// The CUDA runtime. Settings: GPUS, MIG (see nvml.cc), MEMORY (bytes), DRIVER (13000 for
// CUDA 13.0), FAULT_AT (the graph launch that makes an illegal access), FLIP_AT (the one before
// which a bit of the largest allocation flips), and HANG_AT (the launch of a graph with transfers
// that never returns).

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <span>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <cuda.h>

#include "tests/cuda_stand_in/machine.h"

using namespace stand_in;

struct CUgraphExec_st {
  CUgraph_st graph;
  bool uploaded = false;  // That takes memory, and so may synchronise.
};

namespace {

bool faulted = false;
std::span<std::byte> largest_block;

size_t TotalMemory() { return Setting("MEMORY", int64_t{1} << 30); }

// GPU n's UUID is sixteen bytes of n + 1.
std::vector<int> VisibleGpus() {
  const char* mask = std::getenv("CUDA_VISIBLE_DEVICES");
  std::vector<int> visible;
  const auto count = static_cast<int>(Setting("GPUS", 1));
  for (int gpu = 0; mask == nullptr && gpu < count; ++gpu) visible.push_back(gpu);
  for (const absl::string_view entry : absl::StrSplit(mask == nullptr ? "" : mask, ',')) {
    for (int gpu = 0; gpu < count; ++gpu) {
      if (entry == absl::StrCat(gpu) ||
          absl::StartsWith(entry, absl::StrCat(Setting("MIG", 0) > 0 ? "MIG-0" : "GPU-0", gpu + 1)))
        visible.push_back(gpu);
    }
  }
  return visible;
}

CUresult GetDevice(CUdevice* device, int ordinal) {
  *device = VisibleGpus().at(ordinal);
  return CUDA_SUCCESS;
}

CUresult GetUuid(CUuuid* uuid, CUdevice device) {
  std::memset(uuid->bytes, device + 1, sizeof uuid->bytes);
  return CUDA_SUCCESS;
}

cudaError_t Query(const Frontier& frontier) {
  const bool done = Advance(frontier);
  return faulted ? cudaErrorIllegalAddress : done ? cudaSuccess : cudaErrorNotReady;
}

template <typename T>
cudaError_t Create(T** handle) {
  *handle = new T();
  return cudaSuccess;
}

template <typename T>
cudaError_t Destroy(T* handle) {
  delete handle;
  return cudaSuccess;
}

void Collect(const Frontier& frontier, std::set<Work*>& reached) {
  for (const auto& work : frontier) {
    if (reached.insert(work.get()).second) Collect(work->after, reached);
  }
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "an illegal memory access was encountered"
                                          : "out of memory";
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = static_cast<int>(Setting("DRIVER", CUDART_VERSION));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(VisibleGpus().size());
  return *count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int /*device*/) {
  *prop = {.name = "stand-in (not a GPU)", .totalGlobalMem = TotalMemory()};
  if (Setting("MIG", 0) > 0) std::strcat(prop->name, " MIG 1g.1gb");
  prop->major = 9;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned /*cudaVersion*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*driverStatus*/) {
  *funcPtr = std::map<std::string, void*>{{"cuDeviceGet", reinterpret_cast<void*>(GetDevice)},
                                          {"cuDeviceGetUuid", reinterpret_cast<void*>(GetUuid)}}
                 .at(symbol);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  CurrentDevice() = VisibleGpus().at(device);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = TotalMemory();
  *free = *total - DeviceBytesInUse();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  if (DeviceBytesInUse() + size > TotalMemory()) return cudaErrorMemoryAllocation;
  *devPtr = Allocate(Memory::kDevice, size);
  if (size > largest_block.size()) largest_block = {static_cast<std::byte*>(*devPtr), size};
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned flags) {
  *pHost = Allocate((flags & cudaHostAllocMapped) != 0 ? Memory::kMapped : Memory::kPinned, size);
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** pDevice, void* pHost, unsigned /*flags*/) {
  Require(KindOf(pHost, 1) == Memory::kMapped, "the memory is not mapped");
  *pDevice = pHost;
  return cudaSuccess;
}

cudaError_t cudaFree(void* devPtr) {
  if (devPtr == largest_block.data()) largest_block = {};
  Free(devPtr);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* ptr) { return cudaFree(ptr); }

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  RequireDevice(devPtr, count, "a memset's target");
  Enqueue(stream, [=] { std::memset(devPtr, value, count); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const Memory to = KindOf(dst, count);
  const Memory from = KindOf(src, count);
  Require((to == Memory::kDevice) != (from == Memory::kDevice),
          "a copy must have one end on the device");
  Require(kind == cudaMemcpyDefault ||
              kind == (to == Memory::kDevice ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost),
          "a copy's direction does not match its pointers");
  Enqueue(stream, [=] { std::memcpy(dst, src, count); });
  if (to == Memory::kHost || from == Memory::kHost) {
    Advance(stream->frontier);  // An interrupt may cut this short.
    Require(Advance(stream->frontier), "a copy of pageable memory blocks behind a collective");
  }
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  Require(flags == cudaStreamNonBlocking, "a blocking stream would wait for the default stream");
  Streams().insert(*pStream = new CUstream_st());
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  Streams().erase(stream);
  return Destroy(stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return Query(stream->frontier); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return Create(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return Destroy(event); }

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Require(event->capture == nullptr, "an event of a capture is queried");
  return Query(event->frontier);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {stream->frontier, stream->capture};
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  Require(Capturing() == (event->capture != nullptr), "a dependency crosses a capture's border");
  if (event->capture != nullptr && stream->capture == nullptr) {
    *stream = {{}, stream->frontier, event->capture};
    event->capture->streams.push_back(stream);
  }
  stream->frontier.insert(stream->frontier.end(), event->frontier.begin(), event->frontier.end());
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  RequireNoCapture("another capture");
  Capturing() = true;
  *stream = {{}, stream->frontier, new CUgraph_st{.streams = {stream}}};
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  *pCaptureStatus =
      stream->capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  CUgraph_st* graph = *pGraph = stream->capture;
  Require(graph != nullptr && graph->streams[0] == stream,
          "a capture must end on its origin stream");
  std::set<Work*> joined;
  Collect(stream->frontier, joined);
  Require(joined.size() == graph->nodes.size(), "a forked stream did not rejoin the capture");
  for (cudaStream_t member : graph->streams) *member = {member->before_capture};
  Capturing() = false;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *pGraphExec = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return Destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) { return Destroy(graphExec); }

cudaError_t cudaGraphUpload(cudaGraphExec_t graphExec, cudaStream_t /*stream*/) {
  if (!std::exchange(graphExec->uploaded, true)) Synchronize();
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  cudaGraphUpload(graphExec, stream);
  static int64_t with_transfers = 0;
  if (!graphExec->graph.holds.empty() && ++with_transfers == Setting("HANG_AT", 0)) {
    std::fputs("stand-in: a launch hangs\n", stderr);
    while (true) pause();
  }
  static int64_t launches = 0;
  if (++launches == Setting("FAULT_AT", 0)) Enqueue(stream, [] { faulted = true; });
  if (launches == Setting("FLIP_AT", 0)) Enqueue(stream, [] { largest_block[2] ^= std::byte{32}; });
  std::map<Work*, std::shared_ptr<Work>> copies;
  Frontier all = stream->frontier;
  for (const auto& node : graphExec->graph.nodes) {
    all.push_back(copies[node.get()] =
                      std::make_shared<Work>(Work{node->attempt, stream->frontier}));
    for (const auto& earlier : node->after) all.back()->after.push_back(copies.at(earlier.get()));
  }
  stream->frontier = all;
  Enqueue(stream, [] {});
  return cudaSuccess;
}
