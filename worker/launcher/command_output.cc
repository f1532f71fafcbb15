#include "worker/launcher/command_output.h"

#include <algorithm>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include "common/base/text.h"

namespace ddp {
namespace {

constexpr size_t kLongestPiece = 1800;  // The coordinator keeps lines of 2,000 bytes.
constexpr size_t kLongestOutputLine = 1 << 16;
constexpr double kRedrawSeconds = 2;
constexpr double kPromptSeconds = 0.15;
constexpr double kHoldSeconds = 5;
constexpr size_t kMaxHeldLines = 500;

// Colours and cursor moves mean nothing in a log, and tabs would show as escapes.
std::string AsPlainText(const std::string& line) {
  std::string plain;
  for (size_t at = 0; at < line.size(); ++at) {
    if (line.compare(at, 2, "\x1b[") == 0) {
      at = std::min(line.find_first_not_of("0123456789;?", at + 2), line.size());
    } else if (line[at] == '\t') {
      plain.append(8 - plain.size() % 8, ' ');
    } else {
      plain += line[at];
    }
  }
  return Printable(plain);
}

// PyTorch puts "[rank3]: " before each line of a traceback, and so will we.
std::string WithoutRankLabel(const std::string& line) {
  const size_t end = line.find_first_not_of("0123456789", 5);
  if (!line.starts_with("[rank") || end == std::string::npos || line.compare(end, 2, "]:") != 0)
    return line;
  return line.substr(std::min(end + (line.compare(end, 3, "]: ") == 0 ? 3 : 2), line.size()));
}

bool HasAny(const std::string& text, std::initializer_list<const char*> words) {
  return std::any_of(words.begin(), words.end(),
                     [&](const char* word) { return absl::StrContains(text, word); });
}

}  // namespace

void LineCutter::Take(absl::string_view bytes) {
  since_bytes_ = {};
  for (const char next : bytes) {
    if (next == '\r' || next == '\n') {
      overwriting_ = next == '\r';
      if (next == '\n') EmitLine();
      continue;
    }
    // A progress bar redraws its line many times a second.
    if (std::exchange(overwriting_, false) && !line_.empty())
      since_line_.Seconds() > kRedrawSeconds ? EmitLine() : line_.clear();
    if (line_.size() >= kLongestOutputLine && (next & 0xc0) != 0x80) EmitLine();
    if (line_.size() >= 2 * kLongestOutputLine) EmitLine();
    line_ += next;
  }
}

void LineCutter::ShowPrompt() {
  const bool asks = line_.ends_with("(Pdb) ") || line_.ends_with("> ") || line_.ends_with("? ") ||
                    line_.ends_with("] ") || line_.ends_with(": ");
  if (asks && !overwriting_ && since_bytes_.Seconds() > kPromptSeconds) EmitLine();
}

void LineCutter::Finish() {
  if (!line_.empty()) EmitLine();
}

void LineCutter::EmitLine() {
  const std::string text = AsPlainText(std::exchange(line_, ""));
  size_t first = 0;
  do {
    size_t end = std::min(first + kLongestPiece, text.size());
    while ((text[end] & 0xc0) == 0x80) --end;
    emit_(text.substr(first, end - first));
    first = end;
  } while (first < text.size());
  since_line_ = {};
}

void TracebackFilter::Take(const std::string& line) {
  const std::string text = WithoutRankLabel(line);
  if (held_.size() == kMaxHeldLines) Release();
  if (absl::EndsWith(text, "Traceback (most recent call last):")) {
    in_frames_ = true;
    since_held_ = {};
  } else if (!text.empty() && (in_frames_ ? text[0] != ' ' : held_.empty())) {
    in_frames_ = false;
    summary_ = message_ = text;
  } else if (!in_frames_) {
    message_ += text;
  }
  in_frames_ || !held_.empty() ? held_.push_back(text) : emit_(text);
}

void TracebackFilter::ReleaseIfOld() {
  if (since_held_.Seconds() > kHoldSeconds) Release();
}

void TracebackFilter::Release() {
  for (const std::string& line : std::exchange(held_, {})) emit_(line);
  in_frames_ = false;
}

bool TracebackFilter::blames_a_peer() const {
  const std::string text = absl::AsciiStrToLower(message_);
  return HasAny(absl::AsciiStrToLower(summary_), {"gloo", "nccl", "c10d", "torch.distributed"}) &&
         HasAny(text, {"closed by peer", "reset by peer", "broken pipe", "connection refused",
                       "remote process exited", "remote peer", "failed to recv", "socket closed"});
}

}  // namespace ddp
