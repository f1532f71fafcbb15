#include "coordinator/store/artifact_store.h"

#include <ctime>

#include "common/artifact/artifact.h"
#include "common/base/text.h"

namespace ddp::coordinator {
namespace {

constexpr int kArtifactApplicationId = 0x44445046;  // "DDPF"
constexpr int64_t kUploadSeconds = 3600;
constexpr int64_t kSecondsToSubmit = 60;

// The tables call an artifact a parcel. It has a row only once it is whole.
constexpr const char* kArtifactMigrations[] = {
    R"(CREATE TABLE parcels (id TEXT PRIMARY KEY, job TEXT NOT NULL, parts INTEGER NOT NULL, time INTEGER NOT NULL);
       CREATE TABLE chunks (parcel TEXT, part INTEGER, file_chunk BLOB NOT NULL, PRIMARY KEY (parcel, part)))"};

absl::StatusOr<int64_t> NumberFrom(Statement& query) {
  const int64_t number = query.NextRow() ? query.IntAt(0) : 0;
  DDP_RETURN_IF_ERROR(query.Finish());
  return number;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ArtifactStore>> ArtifactStore::Open(const std::string& path,
                                                                   int64_t max_bytes, Judge judge) {
  auto store = std::make_unique<ArtifactStore>();
  store->max_bytes_ = max_bytes;
  store->judge_ = std::move(judge);
  DDP_ASSIGN_OR_RETURN(store->database_,
                       Database::Open(path, kArtifactApplicationId, kArtifactMigrations));
  DDP_RETURN_IF_ERROR(
      store->database_.Execute("DELETE FROM chunks WHERE parcel NOT IN (SELECT id FROM parcels)"));
  Statement total(store->database_, "SELECT sum(length(file_chunk)) FROM chunks");
  DDP_ASSIGN_OR_RETURN(store->bytes_, NumberFrom(total));
  return store;
}

absl::StatusOr<v1::ParcelReceipt> ArtifactStore::Receive(
    const std::string& id, const std::string& job,
    const std::function<bool(v1::FileChunk&)>& read) {
  if (const std::lock_guard lock(mutex_); !arriving_.insert(id).second)
    return absl::UnavailableError("the same files are already arriving.");
  int64_t parts = 0;
  const bool had = Has(id);
  const auto take = [&]() -> absl::StatusOr<v1::ParcelReceipt> {
    if (had) return absl::AlreadyExistsError("the coordinator has these files already.");
    ArtifactInspector inspector;
    int64_t bytes = 0;
    for (v1::FileChunk chunk; read(chunk); ++parts) {
      DDP_RETURN_IF_ERROR(inspector.Add(chunk));
      if ((bytes += std::ssize(chunk.content())) > kMaxUploadBytes && job.empty())
        return BadInput("an upload is limited to ", FormatBytes(kMaxUploadBytes), ".");
      if (Append(id, parts, chunk).ok()) continue;
      DDP_RETURN_IF_ERROR(Sweep());
      DDP_RETURN_IF_ERROR(Append(id, parts, chunk));
    }
    return inspector.Finish();
  };
  absl::StatusOr<v1::ParcelReceipt> receipt = take();
  const std::lock_guard lock(mutex_);
  arriving_.erase(id);
  absl::Status status = receipt.status();
  if (status.ok()) {
    receipt->set_id(id);
    status = Statement(database_, "INSERT INTO parcels VALUES (?, ?, ?, ?)")
                 .Text(id)
                 .Text(job)
                 .Int(parts)
                 .Int(std::time(nullptr))
                 .Finish();
  }
  if (status.ok()) return receipt;
  if (!had) Remove(id).IgnoreError();
  return status;
}

absl::Status ArtifactStore::Append(const std::string& id, int64_t part,
                                   const v1::FileChunk& chunk) {
  const std::string bytes = chunk.SerializeAsString();
  const std::lock_guard lock(mutex_);
  if (bytes_ + std::ssize(bytes) > max_bytes_) {
    return absl::FailedPreconditionError(
        absl::StrCat("the coordinator's ", FormatBytes(max_bytes_),
                     " for uploads and results are full. Raise its --keep-bytes, or use shared "
                     "storage and ship: false."));
  }
  DDP_RETURN_IF_ERROR(Statement(database_, "INSERT INTO chunks VALUES (?, ?, ?)")
                          .Text(id)
                          .Int(part)
                          .Blob(bytes)
                          .Finish());
  bytes_ += std::ssize(bytes);
  return absl::OkStatus();
}

absl::Status ArtifactStore::Send(const std::string& id,
                                 const std::function<bool(const v1::FileChunk&)>& write) {
  for (int64_t part = 0, parts = 1; part < parts; ++part) {
    v1::FileChunk chunk;
    {
      const std::lock_guard lock(mutex_);
      Statement query(database_,
                      "SELECT parts, file_chunk FROM parcels, chunks WHERE id = ? AND parcel = id "
                      "AND part = ?");
      if (!query.Text(id).Int(part).NextRow()) {
        DDP_RETURN_IF_ERROR(query.Finish());
        return absl::NotFoundError("the coordinator does not have these files.");
      }
      parts = query.IntAt(0);
      if (!chunk.ParseFromString(query.BytesAt(1)))
        return absl::DataLossError(database_.path() + " is damaged.");
    }
    if (!write(chunk)) return absl::CancelledError();
  }
  return absl::OkStatus();
}

absl::Status ArtifactStore::Discard(const std::string& id) {
  const std::lock_guard lock(mutex_);
  return Remove(id);
}

bool ArtifactStore::Has(const std::string& id) {
  const std::lock_guard lock(mutex_);
  return Statement(database_, "SELECT 1 FROM parcels WHERE id = ?").Text(id).NextRow();
}

bool ArtifactStore::IsArriving(const std::string& id) {
  const std::lock_guard lock(mutex_);
  return arriving_.contains(id);
}

absl::Status ArtifactStore::Sweep() {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> unwanted;
  std::vector<std::string> spare;
  Statement all(database_, "SELECT id, job, time FROM parcels ORDER BY job != '', time, rowid");
  while (all.NextRow()) {
    const Need need = judge_(all.BytesAt(0), all.BytesAt(1));
    const int64_t upload_age =
        all.BytesAt(1).empty() ? std::time(nullptr) - all.IntAt(2) : kUploadSeconds;
    if (need == Need::kMust || upload_age < kSecondsToSubmit) continue;
    (need == Need::kNone && upload_age >= kUploadSeconds ? unwanted : spare)
        .push_back(all.BytesAt(0));
  }
  DDP_RETURN_IF_ERROR(all.Finish());
  for (const std::string& id : unwanted) DDP_RETURN_IF_ERROR(Remove(id));
  for (const std::string& id : spare) {
    if (bytes_ > max_bytes_ / 5 * 4) DDP_RETURN_IF_ERROR(Remove(id));
  }
  return absl::OkStatus();
}

absl::Status ArtifactStore::Remove(const std::string& id) {
  Statement size(database_, "SELECT sum(length(file_chunk)) FROM chunks WHERE parcel = ?");
  DDP_ASSIGN_OR_RETURN(const int64_t bytes, NumberFrom(size.Text(id)));
  DDP_RETURN_IF_ERROR(Statement(database_, "DELETE FROM parcels WHERE id = ?").Text(id).Finish());
  DDP_RETURN_IF_ERROR(
      Statement(database_, "DELETE FROM chunks WHERE parcel = ?").Text(id).Finish());
  bytes_ -= bytes;
  return database_.Execute("PRAGMA incremental_vacuum");
}

}  // namespace ddp::coordinator
