// The commands that fetch files from the coordinator.

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "client/api/shipping.h"
#include "client/commands/commands.h"
#include "client/ui/table.h"
#include "common/base/text.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

int PrintFiles(const Context& context, const fs::path& folder, const v1::ParcelReceipt& receipt) {
  std::vector<Row> rows = {{"FILE", "SIZE", "SHA-256"}};
  for (const auto& file : receipt.files())
    rows.push_back({folder / file.name(), FormatBytes(file.bytes()), file.sha256()});
  context.Print(receipt, FormatTable(rows));
  return 0;
}

}  // namespace

ExitStatus Download(const Context& context, const DownloadOptions& options) {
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
  return PrintFiles(context, folder, *receipt);
}

// The folder appears only once it is whole. It stays private, since jobs' variables are in it.
ExitStatus BackUp(const Context& context, const BackupOptions& options) {
  std::error_code error;
  const fs::path folder = (fs::absolute(options.folder, error) / "").parent_path();
  if (fs::exists(folder, error) && !fs::is_empty(folder, error))
    return BadInput(options.folder, " exists already. Name a new folder.");
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const ScratchFolder draft,
                       ScratchFolder::Create(folder.string() + ".part-"));
  DDP_ASSIGN_OR_RETURN(const v1::ParcelReceipt receipt, client.BackUp(draft.path()));
  const UniqueFd written(open(draft.path().c_str(), O_RDONLY | O_CLOEXEC));
  if (syncfs(written.get()) != 0 || rename(draft.path().c_str(), folder.c_str()) != 0)
    return SystemError("cannot write " + options.folder);
  return PrintFiles(context, options.folder, receipt);
}

}  // namespace ddp
