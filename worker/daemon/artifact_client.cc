#include "worker/daemon/artifact_client.h"

#include <condition_variable>
#include <filesystem>

#include "common/artifact/artifact_stream.h"
#include "common/base/stopwatch.h"
#include "ddp/v1/worker_service.grpc.pb.h"

namespace ddp {
namespace {

using Stub = v1::WorkerService::Stub;

constexpr auto kPause = std::chrono::milliseconds(500);
constexpr double kLongestFetchSeconds = 3600;

absl::Status Persist(const Route& route, const std::stop_token& stop,
                     const std::function<bool(const absl::Status&)>& tries_again,
                     const std::function<absl::Status(Stub&, grpc::ClientContext&)>& call) {
  while (true) {
    grpc::ClientContext context;
    const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
    const absl::Status status = call(*v1::WorkerService::NewStub(DialCoordinator(route)), context);
    if (!IsPassing(status) || stop.stop_requested() || !tries_again(status)) return status;
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, stop, kPause, [] { return false; });
  }
}

}  // namespace

// Internal is the coordinator's database, as on a full disk.
bool IsPassing(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsResourceExhausted(status) ||
         absl::IsCancelled(status) || absl::IsInternal(status);
}

absl::Status ArtifactClient::Fetch(const std::string& id, const std::string& folder,
                                   const std::stop_token& stop) const {
  const auto tries_again = [watch = Stopwatch()](const absl::Status&) {
    return watch.Seconds() < kLongestFetchSeconds;
  };
  return Persist(route_, stop, tries_again, [&](Stub& stub, grpc::ClientContext& context) {
    std::error_code ignored;
    for (const std::string& name : ListFolder(folder))
      std::filesystem::remove_all(folder + "/" += name, ignored);
    v1::FetchModelRequest request;
    request.set_upload_id(id);
    return UnpackStream(*stub.FetchModel(&context, request), context, folder).status();
  });
}

absl::StatusOr<std::string> ArtifactClient::HandIn(v1::ResultChunk label,
                                                   const std::vector<ArtifactFile>& files,
                                                   const Observer& observer,
                                                   const std::stop_token& stop) const {
  v1::ParcelReceipt receipt;
  const absl::Status status =
      Persist(route_, stop, observer.tries_again, [&](Stub& stub, grpc::ClientContext& context) {
        const auto stream = stub.StoreResults(&context, &receipt);
        absl::Status sent = SendArtifact(files, [&](const v1::FileChunk& chunk) {
          *label.mutable_chunk() = chunk;
          observer.on_chunk();
          return stream->Write(label);
        });
        stream->WritesDone();
        sent.Update(FromGrpc(stream->Finish()));
        return sent;
      });
  if (!status.ok() && !absl::IsAlreadyExists(status)) return status;
  return receipt.id();
}

}  // namespace ddp
