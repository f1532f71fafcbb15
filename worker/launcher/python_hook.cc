#include "worker/launcher/python_hook.h"

#include <filesystem>

namespace ddp {
namespace {

// It hides the Python's own sitecustomize, and so must run that too. A Python without PyTorch is
// some helper of the script's.
constexpr absl::string_view kSiteCustomize = R"(import importlib, importlib.util, os, sys

sys.path.remove(os.path.dirname(__file__))
hook = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize"):
    importlib.import_module("sitecustomize")
sys.modules.setdefault("sitecustomize", hook)
if importlib.util.find_spec("torch"):
    try:
        import ddpctl._startup
    except ImportError as error:
        print(f"exact and world_size need this version's ddpctl package in {sys.executable}: "
              f"{error}. Install it there.", file=sys.stderr, flush=True)
        os._exit(1)
)";

}  // namespace

absl::StatusOr<ScratchFolder> WritePythonHook() {
  std::error_code ignored;
  DDP_ASSIGN_OR_RETURN(
      ScratchFolder folder,
      ScratchFolder::Create(std::filesystem::temp_directory_path(ignored) / "ddp-hook-"));
  const std::string path = folder.path() + "/sitecustomize.py";
  DDP_RETURN_IF_ERROR(WriteFileAtomically(path, path + ".draft", {&kSiteCustomize, 1}));
  return folder;
}

}  // namespace ddp
