#include "worker/launcher/python_environment.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "common/base/digest.h"
#include "worker/launcher/environment.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

// What an environment depends on, and then where the worker's own ddpctl package is.
constexpr char kDescribePython[] = R"(import importlib.util, os, sys
package = importlib.util.find_spec("ddpctl")
print(os.path.realpath(sys.executable), sys.version.split()[0], package.submodule_search_locations[0] if package and package.origin else "", sep="\n"))";

absl::Status RunUv(std::vector<std::string> words, const Subprocess::Environment& variables,
                   const std::stop_token& stop) {
  constexpr size_t kLongestComplaint = 1500;
  const absl::StatusOr<std::string> uv = FindProgram("uv", Subprocess::Inherited());
  if (!uv.ok())
    return BadInput(
        "there is no uv on the worker's PATH. Install it there, as with pip install uv.");
  words.insert(words.begin(),
               {*uv, "--quiet", "--no-config", "--no-python-downloads", "--color=never"});
  const UniqueFd said(memfd_create("uv", MFD_CLOEXEC));
  DDP_ASSIGN_OR_RETURN(
      const auto child,
      Subprocess::Start(words, {{STDOUT_FILENO, said.get()}, {STDERR_FILENO, said.get()}},
                        &variables));
  const std::stop_callback end(stop, [&] { child->Signal(SIGKILL); });
  const absl::Status ending = child->Wait();
  if (ending.ok()) return ending;
  lseek(said.get(), 0, SEEK_SET);
  const std::string text = ReadAll(said.get(), "uv's output", 1 << 24).value_or("");
  const std::vector<absl::string_view> parts =
      absl::StrSplit(text, absl::ByAnyChar(" \n"), absl::SkipEmpty());
  return BadInput("uv ", ending.message(), ": ",
                  absl::StrJoin(parts, " ").substr(0, kLongestComplaint));
}

}  // namespace

absl::StatusOr<PythonEnvironment> PythonEnvironment::Obtain(
    const std::string& lock, const Subprocess::Environment& variables,
    const std::function<void()>& on_build, const std::stop_token& stop) {
  DDP_ASSIGN_OR_RETURN(const std::string python, FindProgram("python3", variables));
  DDP_ASSIGN_OR_RETURN(const std::string description,
                       Subprocess::Output({python, "-c", kDescribePython}));
  std::vector<std::string> facts = absl::StrSplit(description, '\n');
  facts.resize(3);
  const auto build = [&](const std::string& entry) -> absl::Status {
    on_build();
    std::error_code ignored;
    for (const std::string& name : ListFolder(entry))
      fs::remove_all(fs::path(entry) / name, ignored);
    Subprocess::Environment own = variables;
    own["UV_CACHE_DIR"] = entry + "/downloads";
    const absl::string_view content = lock;
    DDP_RETURN_IF_ERROR(
        WriteFileAtomically(entry + "/requirements.txt", entry + "/draft", {&content, 1}));
    DDP_RETURN_IF_ERROR(RunUv({"venv", "--python", facts[0], entry + "/venv"}, own, stop));
    DDP_RETURN_IF_ERROR(RunUv({"pip", "install", "--no-deps", "--python",
                               entry + "/venv/bin/python", "-r", entry + "/requirements.txt"},
                              own, stop));
    fs::remove_all(entry + "/downloads", ignored);
    // No index has the package that fits this worker.
    if (!facts[2].empty())
      fs::create_directory_symlink(
          facts[2], Glob(entry + "/venv/lib/python*/site-packages")[0] + "/ddpctl", ignored);
    return absl::OkStatus();
  };
  const Subprocess::Environment workers = Subprocess::Inherited();
  if (!workers.contains("DDP_ENVIRONMENTS"))
    return BadInput("this worker has no cache for environments. Restart it.");
  const Cache cache(workers.at("DDP_ENVIRONMENTS"),
                    std::atoll(workers.at("DDP_CACHE_BYTES").c_str()));
  PythonEnvironment environment;
  DDP_ASSIGN_OR_RETURN(environment.lease_,
                       cache.Use(Digest().Add(description).Add(lock).Hex(), 0, build, stop));
  return environment;
}

void PythonEnvironment::Activate(Subprocess::Environment& variables) const {
  variables["VIRTUAL_ENV"] = lease_.path + "/venv";
  variables["PATH"] = absl::StrCat(
      lease_.path, "/venv/bin:", variables.contains("PATH") ? variables["PATH"] : "/usr/bin:/bin");
}

}  // namespace ddp
