#include "common/storage/s3_request.h"

#include <curl/curl.h>

#include <pugixml.hpp>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "common/auth/secrets.h"
#include "common/base/text.h"

namespace ddp {
namespace {

constexpr long kSecondsToConnect = 10;
constexpr long kLongestSilence = 30;
constexpr long kBufferBytes = 512 << 10;
constexpr size_t kLargestAnswer = 64 << 20;

struct Transfer {
  CURL* handle;
  const S3Request& request;
  const std::stop_token& stop;
  S3Response response;
  absl::Status stored;
  int64_t received = 0;
  size_t sent = 0;

  long StatusCode() const {
    long code = 0;
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &code);
    return code;
  }
};

// A thread keeps its connections.
CURL* OwnHandle() {
  static const CURLcode initialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  thread_local const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(
      initialized == CURLE_OK ? curl_easy_init() : nullptr, curl_easy_cleanup);
  return handle.get();
}

std::string Escaped(const std::string& text) {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(nullptr, text.c_str(), static_cast<int>(text.size())), curl_free);
  return escaped.get();
}

// Amazon's certificate does not cover a bucket's name with a dot in it.
std::string UrlOf(const S3Settings& settings, const S3Request& request) {
  const auto& [bucket, key] = request.path;
  const std::string amazon = absl::StrCat("s3.", settings.region, ".amazonaws.com",
                                          settings.region.starts_with("cn-") ? ".cn" : "");
  std::string url = !settings.endpoint.empty() ? absl::StrCat(settings.endpoint, "/", bucket)
                    : absl::StrContains(bucket, '.')
                        ? absl::StrCat("https://", amazon, "/", bucket)
                        : absl::StrCat("https://", bucket, ".", amazon);
  absl::StrAppend(&url, "/", absl::StrReplaceAll(Escaped(key), {{"%2F", "/"}}));
  const char* separator = "?";
  for (const auto& [name, value] : request.query)
    absl::StrAppend(&url, std::exchange(separator, "&"), name, "=", Escaped(value));
  return url;
}

size_t TakeHeader(char* data, size_t /*one*/, size_t size, Transfer* transfer) {
  const std::pair<std::string, std::string> line =
      absl::StrSplit(absl::string_view(data, size), absl::MaxSplits(':', 1));
  transfer->response.headers[absl::AsciiStrToLower(line.first)] =
      std::string(absl::StripAsciiWhitespace(line.second));
  return size;
}

size_t TakeBody(char* data, size_t /*one*/, size_t size, Transfer* transfer) {
  if (transfer->request.sink && transfer->StatusCode() / 100 == 2) {
    transfer->stored = transfer->request.sink(transfer->received, {data, size});
    transfer->received += static_cast<int64_t>(size);
  } else if (transfer->response.body.append(data, size).size() > kLargestAnswer) {
    transfer->stored = BadInput("the store's answer is far too long. Check AWS_ENDPOINT_URL.");
  }
  return transfer->stored.ok() ? size : 0;
}

size_t GiveBody(char* data, size_t /*one*/, size_t size, Transfer* transfer) {
  const size_t count = transfer->request.body.copy(data, size, transfer->sent);
  transfer->sent += count;
  return count;
}

int IsStopped(Transfer* transfer, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return transfer->stop.stop_requested() ? 1 : 0;
}

absl::Status Judge(const S3Settings& settings, const S3Request& request, long status,
                   S3Response& response) {
  // Completing an upload can fail after its status has been sent.
  if (status / 100 == 2 && request.method != absl::string_view("POST")) return absl::OkStatus();
  pugi::xml_document document;
  document.load_buffer(response.body.data(), response.body.size());
  const pugi::xml_node error = document.child("Error");
  if (status / 100 == 2 && !error) return absl::OkStatus();
  const std::string code = error.child_value("Code");
  const std::string said =
      Printable(absl::StrCat("HTTP ", status, code.empty() ? "" : " ", code.substr(0, 60)));
  if (status >= 500 || status == 408 || status == 429 || code == "RequestTimeout" ||
      code == "InternalError" || code == "SlowDown" || code == "ConditionalRequestConflict" ||
      code == "XAmzContentSHA256Mismatch") {
    if (status != 501) return absl::UnavailableError("the store answered " + said);
  }
  if (status == 412) return absl::AbortedError("it has changed");
  if (code == "NoSuchBucket")
    return BadInput("there is no bucket ", Quoted(request.path.bucket),
                    ". Create it, or check its name and AWS_ENDPOINT_URL.");
  if (status == 404) return absl::NotFoundError("there is no such object");
  if (const std::string& region = response.headers["x-amz-bucket-region"];
      !region.empty() && region != settings.region)
    return BadInput("its bucket is in the region ", Quoted(region), ". Set AWS_REGION to that.");
  if (code == "RequestTimeTooSkewed")
    return BadInput("the store says that this host's clock is wrong. Set it.");
  if (status == 401 || status == 403 || code == "ExpiredToken" || code == "InvalidToken") {
    return absl::PermissionDeniedError(
        settings.key_id.empty()
            ? absl::StrCat("the store refused a request without credentials (", said,
                           "). Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the worker "
                           "--s3-credentials.")
            : absl::StrCat("the store refused the access key (", said,
                           "). Check the key, its secret and its rights to the bucket."));
  }
  return BadInput("the store answered ", said, ". Check AWS_ENDPOINT_URL and AWS_REGION.");
}

}  // namespace

absl::StatusOr<S3Response> Perform(const S3Settings& settings, const S3Request& request,
                                   const std::stop_token& stop) {
  Transfer transfer = {OwnHandle(), request, stop};
  if (transfer.handle == nullptr) return absl::InternalError("libcurl did not start");
  curl_easy_reset(transfer.handle);
  const auto set = [&](CURLoption option, auto value) {
    curl_easy_setopt(transfer.handle, option, value);
  };
  const std::string url = UrlOf(settings, request);
  std::vector<std::string> lines = request.headers;
  if (!settings.key_id.empty()) {
    set(CURLOPT_AWS_SIGV4, absl::StrCat("aws:amz:", settings.region, ":s3").c_str());
    set(CURLOPT_USERNAME, settings.key_id.c_str());
    set(CURLOPT_PASSWORD, settings.secret.c_str());
    // TLS guards the body already.
    const bool hashes = request.body.empty() || !url.starts_with("https");
    lines.push_back("x-amz-content-sha256: " +
                    (hashes ? Sha256().Add(request.body).Hex() : "UNSIGNED-PAYLOAD"));
    if (!settings.session_token.empty())
      lines.push_back("x-amz-security-token: " + settings.session_token);
  }
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(nullptr, curl_slist_free_all);
  for (const std::string& line : lines)
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  const absl::string_view method = request.method;
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_PATH_AS_IS, 1L);
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_NOBODY, method == "HEAD" ? 1L : 0L);
  if (method == "PUT" || method == "POST") {
    set(CURLOPT_UPLOAD, 1L);
    set(CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
    set(CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
    set(CURLOPT_READFUNCTION, GiveBody);
    set(CURLOPT_READDATA, &transfer);
  }
  set(CURLOPT_CUSTOMREQUEST, request.method);
  set(CURLOPT_HEADERFUNCTION, TakeHeader);
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_WRITEFUNCTION, TakeBody);
  set(CURLOPT_WRITEDATA, &transfer);
  set(CURLOPT_XFERINFOFUNCTION, IsStopped);
  set(CURLOPT_XFERINFODATA, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, kBufferBytes);
  set(CURLOPT_CONNECTTIMEOUT, kSecondsToConnect);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, kLongestSilence);
  if (const char* authority = std::getenv("AWS_CA_BUNDLE")) set(CURLOPT_CAINFO, authority);

  const CURLcode result = curl_easy_perform(transfer.handle);
  DDP_RETURN_IF_ERROR(transfer.stored);
  if (stop.stop_requested()) return absl::CancelledError("it was given up");
  if (result == CURLE_OK) {
    DDP_RETURN_IF_ERROR(Judge(settings, request, transfer.StatusCode(), transfer.response));
    return std::move(transfer.response);
  }
  const std::string problem =
      absl::StrCat("cannot reach ", Printable(url.substr(0, url.find('/', 8))), ": ",
                   curl_easy_strerror(result));
  if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE)
    return BadInput(problem, ". Name the store's authority with AWS_CA_BUNDLE.");
  return result == CURLE_URL_MALFORMAT
             ? BadInput(problem, ". Check AWS_ENDPOINT_URL and AWS_REGION.")
             : absl::UnavailableError(problem);
}

}  // namespace ddp
