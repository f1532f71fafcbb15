#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/support/sync_stream.h>

#include "common/artifact/artifact.h"
#include "common/rpc/rpc.h"

namespace ddp {

// Writes a call's artifact into `folder`, and ends the call.
inline absl::StatusOr<v1::ParcelReceipt> UnpackStream(grpc::ClientReader<v1::FileChunk>& stream,
                                                      grpc::ClientContext& context,
                                                      const std::string& folder) {
  ArtifactUnpacker unpacker(folder);
  absl::Status status;
  for (v1::FileChunk chunk; status.ok() && stream.Read(&chunk);) status = unpacker.Add(chunk);
  if (!status.ok()) context.TryCancel();
  status.Update(FromGrpc(stream.Finish()));
  DDP_RETURN_IF_ERROR(status);
  return unpacker.Finish();
}

}  // namespace ddp
