#include <filesystem>

#include "client/api/shipping.h"
#include "client/commands/commands.h"
#include "client/ui/table.h"
#include "common/base/text.h"

namespace ddp {

ExitStatus Download(const Context& context, const DownloadOptions& options) {
  namespace fs = std::filesystem;
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::Job job, client.Get(options.job_id));
  // The job's own `output` is another person's choice of a path on this host.
  const std::string folder =
      options.folder.empty() ? absl::StrCat("job-", std::atoll(job.id().c_str())) : options.folder;
  std::error_code ignored;
  const bool existed = fs::exists(folder, ignored);
  const absl::StatusOr<v1::ParcelReceipt> receipt = FetchResults(client, job.id(), folder);
  if (!receipt.ok() && !existed) fs::remove(folder, ignored);
  DDP_RETURN_IF_ERROR(receipt.status());
  std::vector<Row> rows = {{"FILE", "SIZE", "SHA-256"}};
  for (const auto& file : receipt->files())
    rows.push_back({fs::path(folder) / file.name(), FormatBytes(file.bytes()), file.sha256()});
  context.Print(*receipt, FormatTable(rows));
  return 0;
}

}  // namespace ddp
