#include "client/api/requirements.h"

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "common/base/text.h"
#include "common/os/subprocess.h"

namespace ddp {
namespace {

// Empty if no worker says, and uv then takes this host's.
std::string OldestPython(const v1::ClusterStatus& status) {
  std::string oldest;
  for (const v1::Worker& worker : status.workers()) {
    const std::string& version = worker.device().python();
    if (!version.empty() &&
        (oldest.empty() || std::pair(version.size(), version) < std::pair(oldest.size(), oldest)))
      oldest = version;
  }
  return oldest;
}

}  // namespace

absl::Status ResolveRequirements(const CoordinatorClient& client, v1::JobSpec& spec) {
  if (spec.requirements().empty() || !spec.requirements_lock().empty()) return absl::OkStatus();
  const std::string& path = spec.requirements();
  DDP_RETURN_IF_ERROR(Within("requirements", OpenRegularFile(path).status()));
  if (!Subprocess::Output({"/usr/bin/env", "uv", "--version"}).ok())
    return BadInput(
        "requirements needs uv, here and on the workers. Install it, as with pip install uv.");
  DDP_ASSIGN_OR_RETURN(const v1::ClusterStatus status, client.Status());
  // No index has the ddpctl package that fits a worker, so each adds its own. These are its needs
  // besides PyTorch.
  const std::string own_needs = "numpy\nsafetensors\n";
  std::vector<std::string> words = {"/usr/bin/env",
                                    "uv",
                                    "pip",
                                    "compile",
                                    "--universal",
                                    "--no-header",
                                    "--no-annotate",
                                    "--color=never",
                                    "--no-progress",
                                    "--no-python-downloads",
                                    "--emit-index-url",
                                    "--emit-find-links",
                                    path,
                                    "-"};
  if (const std::string python = OldestPython(status); !python.empty())
    words.push_back("--python-version=" + python);
  const absl::StatusOr<std::string> resolved = Subprocess::Output(words, own_needs);
  if (!resolved.ok()) {
    const std::vector<absl::string_view> said =
        absl::StrSplit(resolved.status().message(), absl::ByAnyChar(" \n"), absl::SkipEmpty());
    return BadInput("requirements: ", path, ": ", absl::StrJoin(said, " "));
  }
  for (const absl::string_view line : absl::StrSplit(*resolved, '\n', absl::SkipEmpty())) {
    if (absl::StartsWith(line, "-e") || absl::StartsWith(line, ".") || absl::StartsWith(line, "/"))
      return BadInput("requirements: ", path, " names ", Quoted(line),
                      " on this host, which the workers cannot install. Remove it: the script's "
                      "own folder is shipped.");
    // Without it, each worker uses the index that it is set up for.
    if (!absl::StartsWith(line, "--index-url https://pypi.org/"))
      absl::StrAppend(spec.mutable_requirements_lock(), line, "\n");
  }
  return absl::OkStatus();
}

}  // namespace ddp
