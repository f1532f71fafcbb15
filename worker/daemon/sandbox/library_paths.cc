#include "worker/daemon/sandbox/library_paths.h"

#include <fnmatch.h>
#include <pwd.h>
#include <unistd.h>

#include <filesystem>
#include <set>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include "common/job/gpu_probe.h"
#include "common/os/subprocess.h"
#include "worker/daemon/sandbox/elf_links.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

// NVIDIA's libraries load these with dlopen, so no file lists them as needed.
constexpr const char* kLoadedByName[] = {
    "libcuda.so*",  "libcublas*.so*",   "libcudnn*.so*", "libnvidia-*.so*", "libnvrtc*.so*",
    "libnccl*.so*", "libnvJitLink.so*", "libgdrapi.so*", "libibverbs.so*",  "libmlx5.so*"};

std::vector<std::string> Split(absl::string_view text, const char* separators) {
  return absl::StrSplit(text, absl::ByAnyChar(separators), absl::SkipEmpty());
}

bool Matches(const char* pattern, const std::string& name) {
  return fnmatch(pattern, name.c_str(), FNM_PERIOD) == 0;
}

// It errs towards more than the loader would take: every name is looked for in every folder.
class LibrarySearch {
 public:
  explicit LibrarySearch(std::function<bool(const std::string&)> trusted)
      : trusted_(std::move(trusted)) {}

  std::vector<std::string> Run() {
    Subprocess::Environment variables = Subprocess::Inherited();
    for (const std::string& folder : Split(variables["LD_LIBRARY_PATH"], ":;")) AddFolder(folder);
    ReadLoaderSettings("/etc/ld.so.conf");
    for (const char* folder : {"/usr/lib", "/usr/lib64"}) AddFolder(folder);
    for (const std::string& name : Split(variables["LD_PRELOAD"], ": ")) AddLibrary(name);
    AddLibrary(TrainerPath());
    AddLibrary(BesideProgram("ddp-launcher"));
    AddLibrary(variables.contains("DDP_CUDA_LIBRARY") ? variables["DDP_CUDA_LIBRARY"]
                                                      : BesideProgram("../lib/libddp_cuda.so"));
    AddNccl(variables);
    // A library that is found may bring more folders and names.
    while (!pending_.empty()) {
      for (const std::string& path : std::exchange(pending_, {})) AddLibrary(path);
    }
    return {paths_.begin(), paths_.end()};
  }

 private:
  // Returns the path with the links above it resolved, or "" if it is not new or of no use. The
  // last link stays, since a library's $ORIGIN is the folder in which it was found.
  std::string Add(const fs::path& path, fs::file_type type) {
    std::error_code ignored;
    if (!path.is_absolute() || fs::status(path, ignored).type() != type) return "";
    const std::string found = type == fs::file_type::directory
                                  ? fs::canonical(path, ignored)
                                  : fs::canonical(path.parent_path(), ignored) / path.filename();
    return !paths_.contains(found) && trusted_(path) ? *paths_.insert(found).first : "";
  }

  std::string AddFile(const fs::path& path) { return Add(path, fs::file_type::regular); }

  void AddFolder(const std::string& path) {
    const std::string folder = Add(path, fs::file_type::directory);
    if (folder.empty()) return;
    folders_.push_back(folder);
    for (const std::string& name : ListFolder(folder)) {
      const auto fits = [&](const char* pattern) { return Matches(pattern, name); };
      if (names_.contains(name) ||
          std::any_of(std::begin(kLoadedByName), std::end(kLoadedByName), fits))
        pending_.push_back(fs::path(folder) / name);
    }
  }

  // By its path or its name. The file is listed too, as it may be a link out of its folder.
  void AddLibrary(const std::string& name) {
    if (absl::StrContains(name, '/')) {
      const ElfLinks links = ReadElfLinks(AddFile(name));
      for (const std::string& folder : links.search_path) AddFolder(folder);
      pending_.insert(pending_.end(), links.needed.begin(), links.needed.end());
    } else if (names_.insert(name).second) {
      for (const std::string& folder : folders_) pending_.push_back(fs::path(folder) / name);
    }
  }

  void ReadLoaderSettings(const fs::path& file) {
    for (const std::string& line : Split(ReadSystemFile(AddFile(file)), "\n")) {
      std::string entry = line.substr(0, line.find('#'));
      absl::StripAsciiWhitespace(&entry);
      const std::vector<std::string> words = Split(entry, " \t");
      if (words.empty() || words[0] != "include") {
        AddFolder(entry);
        continue;
      }
      for (size_t index = 1; index < words.size(); ++index) {
        const fs::path pattern = file.parent_path() / words[index];
        for (const std::string& name : ListFolder(pattern.parent_path())) {
          if (Matches(pattern.filename().c_str(), name))
            ReadLoaderSettings(pattern.parent_path() / name);
        }
      }
    }
  }

  // NCCL takes a setting from the environment, else from the user's file, else from the system's.
  void AddNccl(Subprocess::Environment variables) {
    std::string own = variables["NCCL_CONF_FILE"];
    if (const passwd* user = getpwuid(getuid()); own.empty() && user != nullptr)
      own = absl::StrCat(user->pw_dir, "/.nccl.conf");
    for (const std::string& file : {own, std::string("/etc/nccl.conf")}) {
      for (const std::string& line : Split(ReadSystemFile(AddFile(file)), "\n")) {
        variables.insert(
            std::pair<std::string, std::string>(absl::StrSplit(line, absl::MaxSplits('=', 1))));
      }
    }
    for (const auto& [name, value] : variables) {
      if (!Matches("NCCL_*_PLUGIN", name)) continue;
      for (const std::string& plugin : Split(value, ",")) AddLibrary(plugin);
    }
    for (const char* name : {"NCCL_TOPO_FILE", "NCCL_GRAPH_FILE", "NCCL_TUNER_CONFIG_FILE"})
      AddFile(variables[name]);
    AddFile("/var/run/nvidia-topologyd/virtualTopology.xml");
  }

  const std::function<bool(const std::string&)> trusted_;
  std::set<std::string> paths_;
  std::vector<std::string> folders_;
  std::set<std::string> names_;
  std::vector<std::string> pending_;
};

}  // namespace

std::vector<std::string> LibraryPaths(const std::function<bool(const std::string&)>& trusted) {
  return LibrarySearch(trusted).Run();
}

}  // namespace ddp
