#pragma once

#include "client/api/coordinator_client.h"

// What travels with a job, so that this host need share no disk with the workers.

namespace ddp {

// Packs a command's folder, or uploads a model, unless the workers are this host's or the job says
// `ship: false`. A model that is not on this host is left for the workers to find.
absl::StatusOr<v1::SubmitJobRequest> RequestFor(const CoordinatorClient& client,
                                                const v1::JobSpec& spec, bool local);

// Whether the job's results are not yet in its output, as this host sees it.
bool AwaitsDownload(const v1::Job& job);

// No file appears before all have passed their checksums, and none that differs is replaced.
absl::StatusOr<v1::ParcelReceipt> FetchResults(const CoordinatorClient& client,
                                               const std::string& id, const std::string& folder);

}  // namespace ddp
