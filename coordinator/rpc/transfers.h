#pragma once

#include <grpcpp/support/sync_stream.h>

#include "coordinator/rpc/backend.h"
#include "ddp/v1/worker_service.grpc.pb.h"

// The RPCs that move artifacts.

namespace ddp::coordinator {

using ChunkWriter = grpc::ServerWriter<v1::FileChunk>;

// Takes a serialised ShippedFolder, and returns its artifact's id. Workers fetch it as they do a
// model.
absl::StatusOr<std::string> StoreFolder(ArtifactStore& artifacts, const std::string& folder);

absl::Status ReceiveModel(Backend& backend, grpc::ServerContext& context,
                          grpc::ServerReader<v1::FileChunk>& reader, v1::ParcelReceipt& receipt);
absl::Status SendModel(Backend& backend, grpc::ServerContext& context, const std::string& id,
                       ChunkWriter& writer);
absl::Status ReceiveResults(Backend& backend, grpc::ServerContext& context,
                            grpc::ServerReader<v1::ResultChunk>& reader,
                            v1::ParcelReceipt& receipt);
absl::Status SendResults(Backend& backend, grpc::ServerContext& context, const std::string& job_id,
                         ChunkWriter& writer);

absl::Status SendBackup(Backend& backend, grpc::ServerContext& context, ChunkWriter& writer);

bool IsCheckpointArtifact(const std::string& id);
absl::Status CheckUpload(Backend& backend, const std::string& id);

}  // namespace ddp::coordinator
