#include "client/api/shipping.h"

#include <filesystem>
#include <iostream>

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include "client/api/pack_folder.h"
#include "client/api/requirements.h"
#include "client/ui/table.h"
#include "common/job/gpu_probe.h"
#include "common/job/job_output.h"
#include "common/job/object_path.h"
#include "common/os/subprocess.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::vector<ArtifactFile>> ModelFiles(const v1::JobSpec& spec) {
  std::set<std::string> paths = {spec.model(), spec.init()};
  DDP_ASSIGN_OR_RETURN(const std::string beside,
                       Subprocess::Output({TrainerPath(), "files", spec.model(), spec.init()}));
  for (const absl::string_view path : absl::StrSplit(beside, '\0')) paths.emplace(path);
  std::vector<ArtifactFile> files;
  int64_t bytes = 0;
  for (const std::string& path : paths) {
    if (std::error_code ignored; !fs::is_regular_file(path, ignored)) continue;
    DDP_ASSIGN_OR_RETURN(OpenFile file, OpenRegularFile(path));
    if (!IsPlainRelativePath(path.substr(1)))
      return BadInput(
          path, " cannot be uploaded, as it leads back out of a link. Write it without \"..\".");
    bytes += file.size;
    files.push_back({path.substr(1), std::move(file)});
  }
  if (bytes <= kMaxUploadBytes && files.size() <= kMaxArtifactFiles) return files;
  return BadInput("model: its files exceed the ", FormatBytes(kMaxUploadBytes), " or ",
                  Count(kMaxArtifactFiles, "file"),
                  " that can be uploaded. Put them on shared storage, and set ship: false.");
}

bool HasChecksum(const std::string& path, const std::string& sha256) {
  absl::StatusOr<OpenFile> file = OpenRegularFile(path);
  if (!file.ok()) return false;
  std::vector<ArtifactFile> one;
  one.push_back({path, *std::move(file)});
  std::string found;
  return SendArtifact(one, [&](const v1::FileChunk& chunk) { return found = chunk.sha256(), true; })
             .ok() &&
         found == sha256;
}

}  // namespace

absl::StatusOr<v1::SubmitJobRequest> RequestFor(const CoordinatorClient& client,
                                                const v1::JobSpec& spec, bool local) {
  v1::SubmitJobRequest request;
  *request.mutable_spec() = spec;
  DDP_RETURN_IF_ERROR(ResolveRequirements(client, *request.mutable_spec()));
  if (!spec.has_ship()) request.mutable_spec()->set_ship(!local);
  if (!request.spec().ship()) return request;
  if (spec.command().empty()) {
    DDP_ASSIGN_OR_RETURN(const std::vector<ArtifactFile> files, ModelFiles(spec));
    if (files.empty()) return request;
    DDP_ASSIGN_OR_RETURN(const v1::ParcelReceipt receipt, client.Upload(files));
    request.set_upload_id(receipt.id());
    return request;
  }
  std::vector<std::string> warnings;
  DDP_ASSIGN_OR_RETURN(*request.mutable_folder(), PackFolder(spec, warnings));
  for (const std::string& warning : warnings) std::cerr << Line("warning: ", warning);
  return request;
}

bool AwaitsDownload(const v1::Job& job) {
  if (!job.spec().ship() || job.spec().output().empty() || IsObjectPath(job.spec().output()) ||
      !job.has_result())
    return false;
  const std::string here = ReadFile(OutputOf(job) + "/result.json", 1 << 24).value_or("");
  return here.empty() || !absl::StrContains(here, job.result().weights_digest());
}

absl::StatusOr<v1::ParcelReceipt> FetchResults(const CoordinatorClient& client,
                                               const std::string& id, const std::string& folder) {
  DDP_ASSIGN_OR_RETURN(const ScratchFolder draft, ScratchFolder::Create(folder + "/.download-"));
  DDP_ASSIGN_OR_RETURN(const v1::ParcelReceipt receipt, client.Download(id, draft.path()));
  std::error_code error;
  for (const auto& file : receipt.files()) {
    const fs::path target = fs::path(folder) / file.name();
    if (exists(fs::symlink_status(target, error)) && !HasChecksum(target, file.sha256()))
      return BadInput(target.string(),
                      " is another run's. Move it, or name another folder: ddpctl download ", id,
                      " FOLDER");
  }
  for (const auto& file : receipt.files()) {
    const fs::path target = fs::path(folder) / file.name();
    fs::create_directories(target.parent_path(), error);
    if (!fs::exists(target, error)) fs::rename(fs::path(draft.path()) / file.name(), target, error);
    if (error) return BadInput("cannot write ", target.string(), ": ", error.message());
  }
  return receipt;
}

}  // namespace ddp
