// NVRTC, and the runtime's calls that load and launch what it makes. The host's compiler builds the
// source into a shared library, and that is the "cubin".

#include <dlfcn.h>
#include <nvrtc.h>
#include <sys/mman.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/strings/substitute.h>

#include "common/os/files.h"
#include "common/os/subprocess.h"
#include "tests/cuda_stand_in/kernel_host.h"
#include "tests/cuda_stand_in/machine.h"

using namespace stand_in;

struct _nvrtcProgram {  // NOLINT(bugprone-reserved-identifier): it is NVRTC's name.
  std::map<std::string, std::string> headers;
  std::string source, log, code;
};

// The prelude has the same struct.
struct CUkern_st {
  void (*call)(const uint64_t* arguments);
  int arguments;
  unsigned max_threads;
};

namespace {

struct Hooks {
  const uint3 *thread, *block;
  void (*sync)();
  float (*shuffle)(unsigned, float, unsigned);
};

// Like NVRTC, it has no standard headers, and knows the mathematical functions anyway.
constexpr char kPrelude[] = R"(
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
struct Position { unsigned x; };
struct Hooks {
  const Position *thread, *block;
  void (*sync)();
  float (*shuffle)(unsigned, float, unsigned);
} hooks;
#define threadIdx (*hooks.thread)
#define blockIdx (*hooks.block)
#define __syncthreads hooks.sync
#define __shfl_xor_sync hooks.shuffle
#define __float_as_uint(value) __builtin_bit_cast(unsigned, float(value))
#define __uint_as_float(bits) __builtin_bit_cast(float, unsigned(bits))
#define isnan __builtin_isnan
#define fmaxf __builtin_fmaxf
#define ONE(name) inline float name(float a) { return __builtin_##name##f(a); }
#define TWO(name) inline float name(float a, float b) { return __builtin_##name##f(a, b); }
ONE(fabs) ONE(sqrt) ONE(exp) ONE(log) ONE(log1p) ONE(tanh) ONE(erf) ONE(sin) ONE(cos) ONE(floor)
ONE(rint) ONE(trunc) TWO(pow) TWO(fmod)

struct Entry { void (*call)(const unsigned long* arguments); int arguments; unsigned max_threads; };
template <typename... T>
struct Call { Call(void (*kernel)(T...), T... arguments) { kernel(arguments...); } };
template <auto kKernel, typename... T>
constexpr Entry EntryOf(void (*)(T...), unsigned max_threads) {
  // Braces evaluate from left to right.
  return {[](const unsigned long* next) { Call<T...>{kKernel, (T)*next++...}; }, sizeof...(T),
          max_threads};
}
)";

std::string Entries(const std::string& source) {
  std::string entries;
  const std::vector<std::string> parts = absl::StrSplit(source, "__launch_bounds__(");
  for (size_t i = 1; i < parts.size(); ++i) {
    const std::vector<std::string> words =
        absl::StrSplit(parts[i], absl::MaxSplits(absl::ByAnyChar("()"), 2));
    absl::SubstituteAndAppend(&entries, "Entry $1_entry = EntryOf<$1>($1, $0);\n", words[0],
                              words[1]);
  }
  return entries;
}

absl::Status Compile(_nvrtcProgram& program) {
  DDP_ASSIGN_OR_RETURN(
      const ddp::ScratchFolder folder,
      ddp::ScratchFolder::Create(std::filesystem::temp_directory_path() / "stand-in-"));
  for (const auto& [name, text] : program.headers)
    std::ofstream(folder.path() + "/" + name) << text;
  const std::string library = folder.path() + "/cubin.so";
  // A GPU faults on a misaligned vector, and with this check so does the host.
  DDP_RETURN_IF_ERROR(
      ddp::Subprocess::Output({DDP_HOST_COMPILER,
                               "-std=c++17",
                               "-xc++",
                               "-",
                               "-o",
                               library,
                               "-I",
                               folder.path(),
                               "-pipe",
                               "-shared",
                               "-fPIC",
                               "-nostdinc",
                               "-nostdlib",
                               "-fno-gnu-unique",
                               "-fno-semantic-interposition",
                               "-ffp-contract=off",
                               "-fsanitize=alignment",
                               "-fsanitize-undefined-trap-on-error",
                               "-Og",
                               "-lm"},
                              absl::StrCat(kPrelude, program.source, Entries(program.source)))
          .status());
  DDP_ASSIGN_OR_RETURN(const std::string code, ddp::ReadFile(library, 1 << 30));
  const uint64_t size = code.size();  // The loader is not told it.
  program.code = std::string(reinterpret_cast<const char*>(&size), sizeof size) + code;
  return absl::OkStatus();
}

template <typename T>
nvrtcResult Give(T* to, const T& value) {
  *to = value;
  return NVRTC_SUCCESS;
}

nvrtcResult Give(char* to, const char* from, size_t size) {
  std::memcpy(to, from, size);
  return NVRTC_SUCCESS;
}

}  // namespace

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "a compilation error"; }
nvrtcResult nvrtcVersion(int* major, int* minor) { return Give(major, *minor = 0); }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* prog, const char* src, const char* /*name*/,
                               int numHeaders, const char* const* headers,
                               const char* const* includeNames) {
  *prog = new _nvrtcProgram{.source = src};
  for (int i = 0; i < numHeaders; ++i) (*prog)->headers[includeNames[i]] = headers[i];
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* prog) {
  delete *prog;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int /*numOptions*/,
                                const char* const* /*options*/) {
  const absl::Status status = Compile(*prog);
  prog->log = std::string(status.message());
  return status.ok() ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t* logSizeRet) {
  return Give(logSizeRet, prog->log.size() + 1);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char* log) {
  return Give(log, prog->log.c_str(), prog->log.size() + 1);
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t* cubinSizeRet) {
  return Give(cubinSizeRet, prog->code.size());
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char* cubin) {
  return Give(cubin, prog->code.data(), prog->code.size());
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code,
                                cudaJitOption* /*jitOptions*/, void** /*jitOptionsValues*/,
                                unsigned /*numJitOptions*/, cudaLibraryOption* /*libraryOptions*/,
                                void** /*libraryOptionValues*/, unsigned /*numLibraryOptions*/) {
  RequireNoCapture("loading a library");
  uint64_t size = 0;
  std::memcpy(&size, code, sizeof size);
  // It stays open, since dlopen knows a library by its path.
  const int file = memfd_create("cubin", MFD_CLOEXEC);
  Require(ddp::WriteAll(file, "a cubin", {static_cast<const char*>(code) + sizeof size, size}).ok(),
          "a cubin cannot be kept");
  void* loaded = dlopen(absl::StrCat("/proc/self/fd/", file).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (loaded == nullptr) Require(false, dlerror());
  *static_cast<Hooks*>(dlsym(loaded, "hooks")) = {&threadIdx, &blockIdx, __syncthreads,
                                                  __shfl_xor_sync};
  *library = static_cast<cudaLibrary_t>(loaded);
  return cudaSuccess;
}

// Work that is still queued may use it, so it stays.
cudaError_t cudaLibraryUnload(cudaLibrary_t /*library*/) { return cudaSuccess; }

cudaError_t cudaLibraryGetKernel(cudaKernel_t* pKernel, cudaLibrary_t library, const char* name) {
  *pKernel = static_cast<cudaKernel_t>(dlsym(library, absl::StrCat(name, "_entry").c_str()));
  return *pKernel == nullptr ? cudaErrorSymbolNotFound : cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* func, dim3 gridDim, dim3 threads, void** args,
                             size_t /*sharedMem*/, cudaStream_t stream) {
  const auto& kernel = *static_cast<const CUkern_st*>(func);
  Require(threads.x <= kernel.max_threads, "a block exceeds its kernel's launch bounds");
  std::vector<uint64_t> words(kernel.arguments);
  for (int i = 0; i < kernel.arguments; ++i) std::memcpy(&words[i], args[i], sizeof words[i]);
  return LaunchGrid({.gridDim = gridDim, .blockDim = threads, .stream = stream}, func,
                    std::as_bytes(std::span(words)),
                    [words, &kernel] { kernel.call(words.data()); });
}
