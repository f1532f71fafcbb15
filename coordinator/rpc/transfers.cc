#include "coordinator/rpc/transfers.h"

#include <thread>

#include "common/artifact/artifact.h"
#include "common/auth/secrets.h"
#include "common/job/job_check.h"
#include "common/job/shipped_folder.h"

namespace ddp::coordinator {
namespace {

constexpr char kUploadPrefix[] = "model-";  // Scripts have it too.
constexpr char kCheckpointPrefix[] = "checkpoint-";
// An older worker hands in the results just after the job's end, and tries every second.
constexpr Seconds kTimeToHandIn = 10;

using Alive = StreamPool::Alive;

std::string ResultsOf(const v1::StoredJob& row) { return "results-" + row.run_id(); }

absl::Status Send(Backend& backend, const std::string& id, ChunkWriter& writer, const Alive& alive,
                  bool is_last = true) {
  return backend.artifacts.Send(id, [&](v1::FileChunk chunk) {
    chunk.set_last(chunk.last() && is_last);
    return alive(), writer.Write(chunk);
  });
}

absl::Status CheckDownloadable(const v1::Job& job) {
  const std::string place =
      job.spec().output().empty() ? job.spec().workdir() : job.spec().output();
  const std::string problem =
      !IsFinal(job.state()) ? "has not ended. Wait for it with `ddpctl logs --follow`."
      : !job.has_result() && job.spec().command().empty() ? "ended without results."
      : !job.spec().ship()
          ? "has ship: false, so its results are only in " + place + " on the workers."
          : "";
  return problem.empty()
             ? absl::OkStatus()
             : absl::FailedPreconditionError(absl::StrCat("job ", job.id(), " ", problem));
}

}  // namespace

bool IsCheckpointArtifact(const std::string& id) { return id.starts_with(kCheckpointPrefix); }

absl::Status CheckUpload(Backend& backend, const std::string& id) {
  if (id.starts_with(kUploadPrefix) && backend.artifacts.Has(id)) return absl::OkStatus();
  return absl::NotFoundError(
      "the coordinator does not have the job's uploaded files. Submit the job again.");
}

absl::StatusOr<std::string> StoreFolder(ArtifactStore& artifacts, const std::string& folder) {
  std::vector<v1::FileChunk> chunks = ChunksOf(kShippedFolderFile, folder);
  auto next = chunks.begin();
  const auto read = [&](v1::FileChunk& chunk) {
    return next != chunks.end() && (chunk.Swap(&*next++), true);
  };
  DDP_ASSIGN_OR_RETURN(const auto receipt,
                       artifacts.Receive(kUploadPrefix + RandomHex(16), "", read));
  return receipt.id();
}

absl::Status ReceiveModel(Backend& backend, grpc::ServerContext& context,
                          grpc::ServerReader<v1::FileChunk>& reader, v1::ParcelReceipt& receipt) {
  return backend.user_transfers.Serve(context, [&](const Caller&, const Alive& alive) {
    const auto read = [&](v1::FileChunk& chunk) { return alive(), reader.Read(&chunk); };
    DDP_ASSIGN_OR_RETURN(receipt,
                         backend.artifacts.Receive(kUploadPrefix + RandomHex(16), "", read));
    return absl::OkStatus();
  });
}

absl::Status SendModel(Backend& backend, grpc::ServerContext& context, const std::string& id,
                       ChunkWriter& writer) {
  if (!IsCheckpointArtifact(id)) DDP_RETURN_IF_ERROR(CheckUpload(backend, id));
  return backend.worker_transfers.Serve(
      context, [&](const Caller&, const Alive& alive) { return Send(backend, id, writer, alive); });
}

absl::Status ReceiveResults(Backend& backend, grpc::ServerContext& context,
                            grpc::ServerReader<v1::ResultChunk>& reader,
                            v1::ParcelReceipt& receipt) {
  return backend.worker_transfers.Serve(context, [&](const Caller&, const Alive& alive) {
    v1::ResultChunk message;
    bool unread = reader.Read(&message);
    DDP_ASSIGN_OR_RETURN(const v1::StoredJob row, backend.cluster_host.FindJob(message.job_id()));
    if (row.run_id() != message.run_id() || !(row.job().spec().ship() || message.is_checkpoint()))
      return absl::NotFoundError("no job awaits these results.");
    const std::string id =
        message.is_checkpoint() ? kCheckpointPrefix + RandomHex(16) : ResultsOf(row);
    const auto read = [&](v1::FileChunk& chunk) {
      alive();
      const bool more = std::exchange(unread, false) || reader.Read(&message);
      chunk.Swap(message.mutable_chunk());
      return more;
    };
    DDP_ASSIGN_OR_RETURN(receipt, backend.artifacts.Receive(id, row.job().id(), read));
    return absl::OkStatus();
  });
}

absl::Status SendResults(Backend& backend, grpc::ServerContext& context, const std::string& job_id,
                         ChunkWriter& writer) {
  return backend.user_transfers.Serve(context, [&](const Caller& caller, const Alive& alive) {
    DDP_ASSIGN_OR_RETURN(const v1::StoredJob row, backend.cluster_host.FindJob(job_id));
    const v1::Job& job = row.job();
    DDP_RETURN_IF_ERROR(CheckOwns(caller, job));
    const std::string id = ResultsOf(row);
    const std::string& checkpoint = row.checkpoint().artifact();
    if ((IsFinal(job.state()) || job.state() == v1::Job::paused) &&
        backend.artifacts.Has(checkpoint)) {
      if (backend.artifacts.Has(id))
        DDP_RETURN_IF_ERROR(Send(backend, id, writer, alive, /*is_last=*/false));
      return Send(backend, checkpoint, writer, alive);
    }
    DDP_RETURN_IF_ERROR(CheckDownloadable(job));
    while (!context.IsCancelled() &&
           (backend.artifacts.IsArriving(id) ||
            (!backend.artifacts.Has(id) &&
             backend.cluster_host.Now() < job.end_time() + kTimeToHandIn))) {
      alive();
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    if (backend.artifacts.Has(id)) return Send(backend, id, writer, alive);
    return absl::NotFoundError(
        absl::StrCat("the coordinator does not have job ", job.id(),
                     "'s results: it wrote none, they never arrived, they exceed its --keep-bytes, "
                     "or newer ones "
                     "took their room. ",
                     "The job's log says where they were written",
                     job.members().empty() ? "" : " on " + job.members(0).host(), "."));
  });
}

// The jobs come first, so that the files that they name are in the copy too.
absl::Status SendBackup(Backend& backend, grpc::ServerContext& context, ChunkWriter& writer) {
  if (backend.state_path.empty())
    return absl::FailedPreconditionError("this coordinator keeps no state. Start it with --state.");
  return backend.user_transfers.Serve(context, [&](const Caller&, const Alive& alive) {
    DDP_ASSIGN_OR_RETURN(const ScratchFolder folder,
                         ScratchFolder::Create(backend.state_path + ".backup-"));
    const auto goes_on = [&] { return alive(), !context.IsCancelled(); };
    DDP_RETURN_IF_ERROR(backend.cluster_host.BackUp(folder.path() + "/state.db", goes_on));
    DDP_RETURN_IF_ERROR(backend.artifacts.BackUp(folder.path() + "/state.db.files", goes_on));
    std::vector<ArtifactFile> files;
    for (const char* name : {"state.db", "state.db.files"}) {
      DDP_ASSIGN_OR_RETURN(OpenFile file, OpenRegularFile(folder.path() + "/" + name));
      files.push_back({name, std::move(file)});
    }
    return SendArtifact(files,
                        [&](const v1::FileChunk& chunk) { return alive(), writer.Write(chunk); });
  });
}

}  // namespace ddp::coordinator
