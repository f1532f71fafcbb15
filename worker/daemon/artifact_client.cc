#include "worker/daemon/artifact_client.h"

#include <condition_variable>
#include <filesystem>

#include <spdlog/spdlog.h>

#include "common/artifact/artifact_stream.h"
#include "common/base/stopwatch.h"
#include "common/base/text.h"
#include "ddp/v1/worker_service.grpc.pb.h"

namespace ddp {
namespace {

using Stub = v1::WorkerService::Stub;

constexpr auto kPause = std::chrono::milliseconds(500);
constexpr auto kTimeAtShutdown = std::chrono::seconds(20);
constexpr double kLongestTrySeconds = 3600;

absl::Status Persist(const Route& route, const std::stop_token& stop,
                     const std::function<absl::Status(Stub&, grpc::ClientContext&)>& call) {
  for (const Stopwatch watch;;) {
    grpc::ClientContext context;
    const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
    const absl::Status status = call(*v1::WorkerService::NewStub(DialCoordinator(route)), context);
    const bool passing = absl::IsUnavailable(status) || absl::IsResourceExhausted(status) ||
                         absl::IsCancelled(status);
    if (!passing || stop.stop_requested() || watch.Seconds() > kLongestTrySeconds) return status;
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, stop, kPause, [] { return false; });
  }
}

}  // namespace

ArtifactClient::~ArtifactClient() {
  const auto deadline = std::chrono::steady_clock::now() + kTimeAtShutdown;
  for (const std::future<void>& delivery : deliveries_) delivery.wait_until(deadline);
  closing_.request_stop();
}

absl::Status ArtifactClient::Fetch(const std::string& upload_id, const std::string& folder,
                                   const std::stop_token& stop) const {
  return Persist(route_, stop, [&](Stub& stub, grpc::ClientContext& context) {
    std::error_code ignored;
    for (const std::string& name : ListFolder(folder))
      std::filesystem::remove_all(folder + "/" += name, ignored);
    v1::FetchModelRequest request;
    request.set_upload_id(upload_id);
    return UnpackStream(*stub.FetchModel(&context, request), context, folder).status();
  });
}

void ArtifactClient::HandIn(const std::string& job_id, const std::string& run_id,
                            std::vector<ArtifactFile> files) {
  deliveries_.remove_if([](const std::future<void>& delivery) {
    return delivery.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  v1::ResultChunk message;
  message.set_job_id(job_id);
  message.set_run_id(run_id);
  deliveries_.push_back(
      std::async(std::launch::async, [this, message, files = std::move(files)]() mutable {
        const absl::Status status =
            Persist(route_, closing_.get_token(), [&](Stub& stub, grpc::ClientContext& context) {
              v1::ParcelReceipt receipt;
              const auto stream = stub.StoreResults(&context, &receipt);
              absl::Status sent = SendArtifact(files, [&](const v1::FileChunk& chunk) {
                *message.mutable_chunk() = chunk;
                return stream->Write(message);
              });
              stream->WritesDone();
              sent.Update(FromGrpc(stream->Finish()));
              return sent;
            });
        if (!status.ok() && !absl::IsAlreadyExists(status))
          spdlog::warn("job {}: its results did not reach the coordinator: {}",
                       Printable(message.job_id()), Printable(status.message()));
      }));
}

}  // namespace ddp
