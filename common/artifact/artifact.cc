#include "common/artifact/artifact.h"

#include <fcntl.h>
#include <unistd.h>

#include <climits>
#include <filesystem>

#include "common/base/text.h"

namespace ddp {
namespace {

constexpr size_t kChunkBytes = 1 << 20;

}  // namespace

absl::Status SendArtifact(const std::vector<ArtifactFile>& files,
                          const std::function<bool(const v1::FileChunk&)>& send) {
  for (const auto& [name, file] : files) {
    v1::FileChunk chunk;
    chunk.set_name(name);
    std::string& content = *chunk.mutable_content();
    Sha256 hash;
    for (int64_t at = 0; chunk.sha256().empty();) {
      content.resize(std::min<int64_t>(kChunkBytes, file.size - at));
      if (pread(file.fd.get(), content.data(), content.size(), at) != std::ssize(content))
        return BadInput(name, " changed or failed while it was being read. Try again.");
      hash.Add(content);
      if ((at += std::ssize(content)) == file.size) chunk.set_sha256(hash.Hex());
      chunk.set_last(at == file.size && &file == &files.back().file);
      if (!send(chunk)) return absl::OkStatus();
    }
  }
  return absl::OkStatus();
}

std::vector<v1::FileChunk> ChunksOf(const std::string& name, absl::string_view content) {
  std::vector<v1::FileChunk> chunks;
  Sha256 hash;
  for (size_t at = 0; at == 0 || at < content.size(); at += kChunkBytes) {
    v1::FileChunk& chunk = chunks.emplace_back();
    chunk.set_name(name);
    chunk.set_content(std::string(content.substr(at, kChunkBytes)));
    hash.Add(chunk.content());
  }
  chunks.back().set_sha256(hash.Hex());
  chunks.back().set_last(true);
  return chunks;
}

absl::Status ArtifactInspector::Add(const v1::FileChunk& chunk) {
  whole_ = chunk.last();
  if (!open_file_) {
    if (!IsPlainRelativePath(chunk.name()) || chunk.name().size() > PATH_MAX ||
        !names_.insert(chunk.name()).second)
      return BadInput(Quoted(chunk.name()), " is not a plain relative path, or comes twice.");
    receipt_.add_files()->set_name(chunk.name());
    open_file_.emplace();
  }
  v1::ParcelReceipt::File& file = *receipt_.mutable_files()->rbegin();
  if (chunk.name() != file.name()) return BadInput(Quoted(file.name()), " has no checksum.");
  const int64_t bytes = std::ssize(chunk.content());
  file.set_bytes(file.bytes() + bytes);
  if (receipt_.files_size() > kMaxArtifactFiles || chunk.content().size() > kChunkBytes ||
      (bytes == 0 && chunk.sha256().empty())) {
    return BadInput("a transfer is limited to ", Count(kMaxArtifactFiles, "file"),
                    ", in chunks of 1 byte to 1 MiB.");
  }
  open_file_->Add(chunk.content());
  if (chunk.sha256().empty()) return absl::OkStatus();
  file.set_sha256(std::exchange(open_file_, std::nullopt)->Hex());
  if (file.sha256() == chunk.sha256()) return absl::OkStatus();
  return absl::DataLossError(Quoted(file.name()) + " does not match its checksum.");
}

absl::StatusOr<v1::ParcelReceipt> ArtifactInspector::Finish() const {
  if (open_file_ || !whole_) return absl::DataLossError("the transfer ended early.");
  return receipt_;
}

absl::Status ArtifactUnpacker::Add(const v1::FileChunk& chunk) {
  DDP_RETURN_IF_ERROR(inspector_.Add(chunk));
  const std::filesystem::path path = absl::StrCat(folder_, "/", chunk.name());
  if (!file_.valid()) {
    std::error_code ignored;
    std::filesystem::create_directories(path.parent_path(), ignored);
    file_ = UniqueFd(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (!file_.valid()) return SystemError("cannot write " + path.string());
  }
  DDP_RETURN_IF_ERROR(WriteAll(file_.get(), path.string(), chunk.content()));
  if (!chunk.sha256().empty()) file_ = UniqueFd();
  return absl::OkStatus();
}

}  // namespace ddp
