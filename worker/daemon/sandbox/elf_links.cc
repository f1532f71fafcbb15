#include "worker/daemon/sandbox/elf_links.h"

#include <elf.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <filesystem>

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "common/os/files.h"

namespace ddp {
namespace {

// Only a few pages are read, as NVIDIA's libraries are hundreds of megabytes.
template <typename T>
std::vector<T> ReadAt(const OpenFile& file, uint64_t offset, uint64_t count) {
  constexpr uint64_t kMaxItems = 1 << 16;
  std::vector<T> items(std::min(count, kMaxItems));
  const ssize_t bytes =
      pread(file.fd.get(), items.data(), items.size() * sizeof(T), static_cast<off_t>(offset));
  items.resize(std::max<ssize_t>(bytes, 0) / sizeof(T));
  return items;
}

std::string TextAt(const OpenFile& file, const std::vector<Elf64_Phdr>& segments,
                   uint64_t address) {
  for (const Elf64_Phdr& segment : segments) {
    const uint64_t offset = address - segment.p_vaddr;
    if (segment.p_type != PT_LOAD || offset >= segment.p_filesz) continue;
    const auto text = ReadAt<char>(file, segment.p_offset + offset, size_t{4} * PATH_MAX);
    return {text.begin(), std::find(text.begin(), text.end(), '\0')};
  }
  return "";
}

}  // namespace

ElfLinks ReadElfLinks(const std::string& path) {
  const absl::StatusOr<OpenFile> file = OpenRegularFile(path);
  if (!file.ok()) return {};
  const auto header = ReadAt<Elf64_Ehdr>(*file, 0, 1);
  if (header.empty() || std::memcmp(header[0].e_ident, ELFMAG, SELFMAG) != 0 ||
      header[0].e_ident[EI_CLASS] != ELFCLASS64)
    return {};
  const auto segments = ReadAt<Elf64_Phdr>(*file, header[0].e_phoff, header[0].e_phnum);
  std::vector<Elf64_Dyn> entries;
  for (const Elf64_Phdr& segment : segments) {
    if (segment.p_type == PT_DYNAMIC)
      entries = ReadAt<Elf64_Dyn>(*file, segment.p_offset, segment.p_filesz / sizeof(Elf64_Dyn));
  }
  uint64_t strings = 0;
  for (const Elf64_Dyn& entry : entries) {
    if (entry.d_tag == DT_STRTAB) strings = entry.d_un.d_ptr;
  }
  const std::string origin = std::filesystem::path(path).parent_path();
  ElfLinks links;
  for (const Elf64_Dyn& entry : entries) {
    if (entry.d_tag != DT_NEEDED && entry.d_tag != DT_RUNPATH && entry.d_tag != DT_RPATH) continue;
    const std::string text =
        absl::StrReplaceAll(TextAt(*file, segments, strings + entry.d_un.d_val),
                            {{"$ORIGIN", origin}, {"${ORIGIN}", origin}});
    auto& list = entry.d_tag == DT_NEEDED ? links.needed : links.search_path;
    for (const absl::string_view part : absl::StrSplit(text, ':')) list.emplace_back(part);
  }
  return links;
}

}  // namespace ddp
