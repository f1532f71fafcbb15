#include "common/storage/object_store.h"

#include <curl/curl.h>
#include <unistd.h>

#include <condition_variable>
#include <pugixml.hpp>
#include <sstream>
#include <thread>

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>

#include "common/base/digest.h"
#include "common/base/text.h"
#include "common/os/pages.h"

namespace ddp {
namespace {

constexpr double kSecondsBetweenReads = 5;
constexpr double kFirstBackoff = 0.05;
constexpr double kLongestBackoff = 5;
constexpr int kUploadConnections = 4;

absl::Status ParseAnswer(const S3Response& response, const char* root,
                         pugi::xml_document& document) {
  if (document.load_buffer(response.body.data(), response.body.size()) && document.child(root))
    return absl::OkStatus();
  return BadInput("the answer is not an object store's. Check AWS_ENDPOINT_URL.");
}

// As in a form: a plus is a space.
std::string Unescaped(absl::string_view text) {
  const std::string spaced = absl::StrReplaceAll(text, {{"+", " "}});
  int size = 0;
  const std::unique_ptr<char, decltype(&curl_free)> plain(
      curl_easy_unescape(nullptr, spaced.c_str(), static_cast<int>(spaced.size()), &size),
      curl_free);
  return {plain.get(), static_cast<size_t>(size)};
}

}  // namespace

int64_t PartBytesFor(int64_t object_bytes) {
  constexpr int64_t kUsualPart = 32 << 20;
  constexpr int64_t kMaxParts = 10'000;
  return std::max(kUsualPart, DivideUp(object_bytes, kMaxParts));
}

absl::Status OnConnections(int64_t count, int connections, const Patience& patience,
                           const std::function<absl::Status(int64_t, const Patience&)>& task) {
  if (count == 1) return task(0, patience);
  std::stop_source failed;
  const std::stop_callback pass_on(patience.stop, [&] { failed.request_stop(); });
  std::atomic<int64_t> next = 0;
  absl::Status first_error = absl::CancelledError("it was given up");
  {
    std::vector<std::jthread> threads(std::min<int64_t>(count, connections));
    for (std::jthread& thread : threads) {
      thread = std::jthread([&, shared = Patience{failed.get_token(), patience.tries_again}] {
        for (int64_t number = 0; !failed.stop_requested() && (number = next++) < count;) {
          if (absl::Status status = task(number, shared); !status.ok() && failed.request_stop())
            first_error = std::move(status);
        }
      });
    }
  }
  return failed.stop_requested() ? first_error : absl::OkStatus();
}

absl::StatusOr<S3Settings> ObjectStore::Settings() const {
  const std::lock_guard lock(mutex_);
  if (!settings_ || since_read_.Seconds() > kSecondsBetweenReads) {
    since_read_ = {};
    absl::StatusOr<S3Settings> read = S3Settings::Load(credentials_file_);
    if (!read.ok() && !settings_) return read;  // Otherwise it may be in the middle of its renewal.
    if (read.ok()) settings_ = *std::move(read);
  }
  return *settings_;
}

absl::StatusOr<S3Response> ObjectStore::Call(const S3Request& request,
                                             const Patience& patience) const {
  const Stopwatch watch;
  for (double backoff = kFirstBackoff;; backoff = std::min(2 * backoff, kLongestBackoff)) {
    DDP_ASSIGN_OR_RETURN(const S3Settings settings, Settings());
    absl::StatusOr<S3Response> answer =
        Within(request.path.ToString(), Perform(settings, request, patience.stop));
    if (!absl::IsUnavailable(answer.status()) ||
        !patience.tries_again(answer.status(), watch.Seconds()))
      return answer;
    const std::chrono::duration<double> pause(backoff *
                                              static_cast<double>(500 + RandomBits() % 500) / 1000);
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, patience.stop, pause, [] { return false; });
  }
}

absl::StatusOr<StoredObject> ObjectStore::Head(const ObjectPath& path,
                                               const Patience& patience) const {
  DDP_ASSIGN_OR_RETURN(S3Response answer, Call({"HEAD", path}, patience));
  StoredObject object = {path.key, 0, answer.headers["etag"]};
  if (absl::SimpleAtoi(answer.headers["content-length"], &object.bytes) && !object.etag.empty())
    return object;
  return BadInput(path.ToString(),
                  ": the answer is not an object store's. Check AWS_ENDPOINT_URL.");
}

// XML cannot hold every key, so they come escaped.
absl::StatusOr<std::vector<StoredObject>> ObjectStore::List(const ObjectPath& prefix,
                                                            const Patience& patience) const {
  S3Request request = {"GET",
                       {prefix.bucket},
                       {{"encoding-type", "url"}, {"list-type", "2"}, {"prefix", prefix.key}}};
  std::vector<StoredObject> objects;
  while (true) {
    DDP_ASSIGN_OR_RETURN(const S3Response answer, Call(request, patience));
    pugi::xml_document document;
    DDP_RETURN_IF_ERROR(
        Within(prefix.ToString(), ParseAnswer(answer, "ListBucketResult", document)));
    const pugi::xml_node page = document.document_element();
    const bool escaped = page.child_value("EncodingType") == absl::string_view("url");
    for (const pugi::xml_node entry : page.children("Contents")) {
      const char* key = entry.child_value("Key");
      objects.push_back({escaped ? Unescaped(key) : key, entry.child("Size").text().as_llong(),
                         entry.child_value("ETag")});
    }
    if (!page.child("IsTruncated").text().as_bool()) break;
    const std::string token = page.child_value("NextContinuationToken");
    if (token == std::exchange(request.query["continuation-token"], token) || token.empty())
      return BadInput(prefix.ToString(),
                      ": the store's listing breaks off. It must support ListObjectsV2.");
  }
  std::ranges::sort(objects, {}, &StoredObject::key);
  return objects;
}

absl::StatusOr<S3Response> ObjectStore::Get(const ObjectPath& path,
                                            const Patience& patience) const {
  return Call({"GET", path}, patience);
}

absl::Status ObjectStore::GetRange(const std::string& bucket, const StoredObject& object,
                                   Range range, int fd, const Patience& patience) const {
  if (range.empty()) return absl::OkStatus();
  S3Request request = {"GET", {bucket, object.key}, {}, {"If-Match: " + object.etag}};
  if (range.size() < object.bytes)
    request.headers.push_back(absl::StrCat("Range: bytes=", range.first, "-", range.end - 1));
  int64_t received = 0;
  request.sink = [&](int64_t offset, absl::string_view bytes) {
    if ((received = offset + std::ssize(bytes)) > range.size())
      return absl::AbortedError("it has changed");
    for (ssize_t count = 0; !bytes.empty(); bytes.remove_prefix(count), offset += count) {
      if ((count = pwrite(fd, bytes.data(), bytes.size(), range.first + offset)) < 0)
        return SystemError("cannot write it to this host's disk");
    }
    return absl::OkStatus();
  };
  DDP_ASSIGN_OR_RETURN(S3Response answer, Call(request, patience));
  if (received == range.size() && answer.headers["etag"] == object.etag) return absl::OkStatus();
  return absl::AbortedError(request.path.ToString() + ": it has changed");
}

absl::Status ObjectStore::PutIf(const ObjectPath& path, absl::string_view content,
                                const std::string& etag, const Patience& patience) const {
  const absl::Status put =
      Call({"PUT", path, {}, {etag.empty() ? "If-None-Match: *" : "If-Match: " + etag}, content},
           patience)
          .status();
  return absl::IsNotFound(put) && !etag.empty() ? absl::AbortedError(put.message()) : put;
}

absl::StatusOr<StoredObject> ObjectStore::Put(const ObjectPath& path, const OpenFile& file,
                                              const Patience& patience) const {
  DDP_ASSIGN_OR_RETURN(const Pages pages, Pages::MapOpenFile(file.fd.get(), file.size));
  if (file.size <= PartBytesFor(file.size)) {
    DDP_ASSIGN_OR_RETURN(S3Response answer, Call({"PUT", path, {}, {}, pages.text()}, patience));
    return StoredObject{path.key, file.size, answer.headers["etag"]};
  }
  DDP_ASSIGN_OR_RETURN(const S3Response begun, Call({"POST", path, {{"uploads", ""}}}, patience));
  pugi::xml_document document;
  DDP_RETURN_IF_ERROR(
      Within(path.ToString(), ParseAnswer(begun, "InitiateMultipartUploadResult", document)));
  const std::string upload = document.document_element().child_value("UploadId");
  const absl::Status sent = PutParts(path, pages.text(), upload, patience);
  if (sent.ok()) return Head(path, patience);
  if (!absl::IsCancelled(sent))  // Its parts cost money until they are removed.
    Call({"DELETE", path, {{"uploadId", upload}}}, {patience.stop}).IgnoreError();
  return sent;
}

absl::Status ObjectStore::PutParts(const ObjectPath& path, absl::string_view content,
                                   const std::string& upload, const Patience& patience) const {
  const int64_t part_bytes = PartBytesFor(std::ssize(content));
  std::vector<std::string> etags(DivideUp(std::ssize(content), part_bytes));
  DDP_RETURN_IF_ERROR(OnConnections(
      std::ssize(etags), kUploadConnections, patience, [&](int64_t part, const Patience& shared) {
        const S3Request request = {"PUT",
                                   path,
                                   {{"partNumber", absl::StrCat(part + 1)}, {"uploadId", upload}},
                                   {},
                                   content.substr(part * part_bytes, part_bytes)};
        DDP_ASSIGN_OR_RETURN(S3Response answer, Call(request, shared));
        etags[part] = answer.headers["etag"];
        return absl::OkStatus();
      }));
  pugi::xml_document document;
  pugi::xml_node list = document.append_child("CompleteMultipartUpload");
  for (size_t part = 0; part < etags.size(); ++part) {
    pugi::xml_node entry = list.append_child("Part");
    entry.append_child("PartNumber").text() = part + 1;
    entry.append_child("ETag").text() = etags[part].c_str();
  }
  std::ostringstream text;
  document.save(text, "", pugi::format_raw);
  absl::Status completed =
      Call({"POST", path, {{"uploadId", upload}}, {}, text.str()}, patience).status();
  if (!absl::IsNotFound(completed)) return completed;
  // The upload is also unknown once an earlier try has completed it, and only its answer was lost.
  const absl::StatusOr<StoredObject> object = Head(path, patience);
  return object.ok() && object->bytes == std::ssize(content) ? absl::OkStatus() : completed;
}

absl::Status ObjectStore::Delete(const ObjectPath& path, const Patience& patience) const {
  const absl::Status deleted = Call({"DELETE", path}, patience).status();
  return absl::IsNotFound(deleted) ? absl::OkStatus() : deleted;
}

}  // namespace ddp
