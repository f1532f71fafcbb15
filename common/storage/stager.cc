#include "common/storage/stager.h"

#include <fcntl.h>
#include <fnmatch.h>

#include <climits>
#include <filesystem>
#include <set>

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "common/base/digest.h"
#include "common/base/text.h"
#include "common/job/gpu_probe.h"
#include "common/os/subprocess.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

constexpr int kDownloadConnections = 12;
constexpr double kSecondsBetweenReports = 0.2;

absl::Status CheckIsFileName(const std::string& bucket, const std::string& key) {
  const std::vector<absl::string_view> parts = absl::StrSplit(key, '/');
  if (IsPlainRelativePath(key) &&
      std::ranges::all_of(parts, [](absl::string_view part) { return part.size() <= NAME_MAX; }))
    return absl::OkStatus();
  return BadInput(
      "s3://", bucket, "/", Printable(key),
      " cannot be a file's name: a part of it is empty, . or .., or too long. Rename the object.");
}

}  // namespace

absl::Status DownloadObjects(const ObjectStore& store, const std::string& bucket,
                             const std::vector<StoredObject>& objects, size_t cut,
                             const std::string& folder,
                             const std::function<void(int64_t)>& on_bytes,
                             const Patience& patience) {
  const std::string drafts = folder + "/.ddp-parts";
  const auto path_of = [&](size_t index) {
    return fs::path(folder) / objects[index].key.substr(cut);
  };
  std::error_code error;
  std::vector<std::pair<size_t, Range>> parts;
  std::vector<std::atomic<int64_t>> missing(objects.size());
  std::atomic<int64_t> bytes = 0;
  for (size_t index = 0; index < objects.size(); ++index) {
    const int64_t size = objects[index].bytes;
    DDP_RETURN_IF_ERROR(CheckIsFileName(bucket, objects[index].key));
    if (fs::is_regular_file(path_of(index), error)) {
      bytes += size;
      continue;
    }
    missing[index] = std::max<int64_t>(DivideUp(size, PartBytesFor(size)), 1);
    for (int64_t part = 0; part < missing[index]; ++part)
      parts.emplace_back(index, Piece({0, size}, PartBytesFor(size), part));
  }
  fs::remove_all(drafts, error);
  fs::create_directories(drafts, error);
  const absl::Status fetched = OnConnections(
      std::ssize(parts), kDownloadConnections, patience,
      [&](int64_t number, const Patience& shared) {
        const auto [index, range] = parts[number];
        const std::string draft = absl::StrCat(drafts, "/", index);
        const UniqueFd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0444 | S_IWUSR));
        if (!file.valid()) return SystemError("cannot write to " + folder);
        DDP_RETURN_IF_ERROR(store.GetRange(bucket, objects[index], range, file.get(), shared));
        on_bytes(bytes += range.size());
        if (--missing[index] > 0) return absl::OkStatus();
        std::error_code ignored;
        fs::create_directories(path_of(index).parent_path(), ignored);
        if (rename(draft.c_str(), path_of(index).c_str()) == 0) return absl::OkStatus();
        return errno == ENOTDIR || errno == EISDIR
                   ? BadInput(
                         "s3://", bucket, "/", Printable(objects[index].key),
                         " and another key make one name both a file and a folder. Rename one.")
                   : SystemError("cannot write to " + folder);
      });
  fs::remove_all(drafts, error);
  return fetched;
}

absl::StatusOr<std::vector<std::string>> CompanionsOf(const std::string& key,
                                                      const std::string& path, int ruleset) {
  if (key != "model" && key != "init") return std::vector<std::string>();
  DDP_ASSIGN_OR_RETURN(const std::string names,
                       Subprocess::Output({TrainerPath(), "files", key == "model" ? path : "",
                                           key == "init" ? path : ""},
                                          "", ruleset));
  return std::vector<std::string>(absl::StrSplit(names, '\0', absl::SkipEmpty()));
}

absl::Status Stager::Stage(v1::JobSpec& spec, const Patience& patience) {
  for (const auto& [key, path] : InputPathsOf(spec))
    DDP_RETURN_IF_ERROR(Stage(key, *path, patience));
  return absl::OkStatus();
}

absl::Status Stager::Stage(const std::string& key, std::string& path, const Patience& patience) {
  if (!IsObjectPath(path)) return absl::OkStatus();
  const auto stage = [&]() -> absl::Status {
    DDP_ASSIGN_OR_RETURN(const ObjectPath given, Within(Printable(path), ObjectPath::Parse(path)));
    DDP_ASSIGN_OR_RETURN(std::vector<StoredObject> objects, Find(given, patience));
    DDP_ASSIGN_OR_RETURN(std::string root, Hold(given, objects, patience));
    DDP_ASSIGN_OR_RETURN(const std::vector<std::string> beside,
                         companions_(key, root + "/" + given.key));
    const fs::path folder = (fs::path(root) / given.key).parent_path();
    for (const std::string& file : beside) {
      const fs::path plain = fs::path(file).lexically_normal();
      if (!IsWithin(plain, folder)) continue;  // The engine says what is wrong with it.
      DDP_ASSIGN_OR_RETURN(objects.emplace_back(),
                           store_.Head({given.bucket, plain.lexically_relative(root)}, patience));
    }
    std::ranges::sort(objects, {}, &StoredObject::key);
    const auto same = [](const StoredObject& a, const StoredObject& b) { return a.key == b.key; };
    objects.erase(std::unique(objects.begin(), objects.end(), same), objects.end());
    if (!beside.empty()) {
      DDP_ASSIGN_OR_RETURN(root, Hold(given, objects, patience));
    }
    path = root + (given.key.empty() ? "" : "/") + given.key;
    return absl::OkStatus();
  };
  const absl::Status staged = Within(key, stage());
  if (absl::IsAborted(staged))
    return BadInput(staged.message(),
                    " since it was listed. Submit the job once its objects are complete.");
  return absl::IsUnavailable(staged)
             ? BadInput(staged.message(), ". Check AWS_ENDPOINT_URL, and that the store is up.")
             : staged;
}

// One object needs no right to list its bucket.
absl::StatusOr<std::vector<StoredObject>> Stager::Find(const ObjectPath& path,
                                                       const Patience& patience) const {
  const std::string without_member = path.key.substr(0, path.key.rfind('#'));
  for (const std::string& key : std::set{path.key, without_member}) {
    if (key.empty()) continue;
    const absl::StatusOr<StoredObject> object = store_.Head({path.bucket, key}, patience);
    if (object.ok()) return std::vector{*object};
    // An answer to HEAD has no body that would say more.
    if (absl::IsUnavailable(object.status()) || absl::IsCancelled(object.status()))
      return object.status();
  }
  const size_t wildcard = path.key.find_first_of("*?[");
  DDP_ASSIGN_OR_RETURN(
      std::vector<StoredObject> objects,
      store_.List({path.bucket,
                   wildcard == std::string::npos ? path.Prefix() : path.key.substr(0, wildcard)},
                  patience));
  std::erase_if(objects, [&](const StoredObject& object) {
    const auto fits = [&](const std::string& pattern) {
      return fnmatch(pattern.c_str(), object.key.c_str(),
                     FNM_PATHNAME | FNM_PERIOD | FNM_LEADING_DIR) == 0;
    };
    // Consoles mark a folder with an empty object.
    return object.key.ends_with('/') ||
           !(object.key.starts_with(path.Prefix()) || fits(path.key) || fits(without_member));
  });
  if (!objects.empty()) return objects;
  if (const absl::Status direct = store_.Head(path, patience).status();
      absl::IsPermissionDenied(direct))
    return direct;
  return BadInput(path.ToString(), " names no object. Check the key.");
}

absl::StatusOr<std::string> Stager::Hold(const ObjectPath& path,
                                         const std::vector<StoredObject>& objects,
                                         const Patience& patience) {
  DDP_ASSIGN_OR_RETURN(const S3Settings settings, store_.Settings());
  Digest digest;
  digest.Add(settings.endpoint).Add(path.bucket);
  v1::Staging progress;
  progress.set_path(path.ToString());
  for (const StoredObject& object : objects) {
    digest.Add(object.key).Add(object.etag).Add(absl::StrCat(object.bytes));
    progress.set_total_bytes(progress.total_bytes() + object.bytes);
  }
  const auto fill = [&](const std::string& entry) {
    std::mutex reporting;
    Stopwatch since_report;
    const auto on_bytes = [&](int64_t bytes) {
      const std::lock_guard lock(reporting);
      if (since_report.Seconds() < kSecondsBetweenReports) return;
      since_report = {};
      progress.set_bytes(bytes);
      on_progress_(progress);
    };
    on_progress_(progress);
    absl::Status fetched =
        DownloadObjects(store_, path.bucket, objects, 0, entry + "/objects", on_bytes, patience);
    on_progress_({});
    return fetched;
  };
  DDP_ASSIGN_OR_RETURN(Cache::Lease lease,
                       cache_.Use(digest.Hex(), progress.total_bytes(), fill, patience.stop));
  const std::lock_guard lock(mutex_);
  leases_.push_back(std::move(lease.lock));
  return translations_.emplace_back(lease.path + "/objects", "s3://" + path.bucket).first;
}

void Stager::Translate(std::string& text) const {
  const std::lock_guard lock(mutex_);
  absl::StrReplaceAll(translations_, &text);
}

void Stager::Release() {
  const std::lock_guard lock(mutex_);
  leases_.clear();
}

}  // namespace ddp
