#pragma once

#include <functional>
#include <optional>
#include <set>

#include "common/auth/secrets.h"
#include "common/os/files.h"
#include "ddp/v1/parcel.pb.h"

// Files that travel as a stream of chunks, with checksums from the first reader to the last writer.

namespace ddp {

// A model at ONNX's limit, in two forms. Results are limited only by the coordinator's room.
inline constexpr int64_t kMaxUploadBytes = 4'500'000'000;
inline constexpr int kMaxArtifactFiles = 2000;

struct ArtifactFile {
  std::string name;
  OpenFile file;
};

// Stops early, without an error, once `send` returns false.
absl::Status SendArtifact(const std::vector<ArtifactFile>& files,
                          const std::function<bool(const v1::FileChunk&)>& send);

// Of an artifact with one file, which is in memory.
std::vector<v1::FileChunk> ChunksOf(const std::string& name, absl::string_view content);

// Checks names, the sizes of chunks, and checksums.
class ArtifactInspector {
 public:
  absl::Status Add(const v1::FileChunk& chunk);
  absl::StatusOr<v1::ParcelReceipt> Finish() const;

 private:
  v1::ParcelReceipt receipt_;
  std::set<std::string> names_;
  std::optional<Sha256> open_file_;
  bool whole_ = false;
};

// Writes an artifact's files into a folder, which should be new.
class ArtifactUnpacker {
 public:
  explicit ArtifactUnpacker(std::string folder) : folder_(std::move(folder)) {}

  absl::Status Add(const v1::FileChunk& chunk);
  absl::StatusOr<v1::ParcelReceipt> Finish() const { return inspector_.Finish(); }

 private:
  std::string folder_;
  ArtifactInspector inspector_;
  UniqueFd file_;
};

}  // namespace ddp
