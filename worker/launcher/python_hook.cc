#include "worker/launcher/python_hook.h"

#include <unistd.h>

#include <csignal>
#include <filesystem>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "common/base/text.h"
#include "common/os/process_tree.h"

namespace ddp {
namespace {

constexpr absl::string_view kSiteCustomize =
#include "sitecustomize.inc"
    ;

constexpr double kSecondsUntilSignal = 1;
constexpr double kSecondsToAnswer = 1.3;
constexpr size_t kMaxPythonsARank = 8;
constexpr size_t kLongestStack = 8 << 10;

int StackSignal() { return SIGRTMAX - 3; }

bool IsInAny(absl::string_view frame, std::initializer_list<const char*> folders) {
  const absl::string_view file = frame.substr(0, frame.find("\", line "));
  return std::ranges::any_of(folders,
                             [&](const char* each) { return absl::StrContains(file, each); });
}

// The first thread's frames, the innermost first.
std::vector<absl::string_view> FramesIn(absl::string_view text) {
  std::vector<absl::string_view> frames;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    if (absl::StartsWith(line, "  File ")) {
      frames.push_back(absl::StripAsciiWhitespace(line));
    } else if (!frames.empty()) {
      break;
    }
  }
  return frames;
}

void Locate(absl::string_view text, v1::Stack& stack) {
  const std::vector<absl::string_view> frames = FramesIn(text);
  if (frames.empty()) return;
  const auto is_library = [](absl::string_view frame) {
    return IsInAny(frame, {"/lib/python", "-packages/", "/ddpctl/_", "<frozen"});
  };
  const auto own = std::ranges::find_if_not(frames, is_library);
  stack.set_place(Printable(own == frames.end() ? frames[0] : *own));
  // A ddpctl.Job's backward pass only computes, while DDP's also waits for its sums.
  const bool in_backward = IsInAny(frames[0], {"/torch/autograd/"}) && stack.has_collectives();
  stack.set_waits(in_backward || std::any_of(frames.begin(), own, [&](absl::string_view frame) {
                    return IsInAny(frame, {"/torch/distributed/", "/torch/nn/parallel/"}) ||
                           (frame == frames[0] && IsInAny(frame, {"/ddpctl/_"}));
                  }));
}

}  // namespace

absl::StatusOr<PythonHook> PythonHook::Write() {
  std::error_code ignored;
  PythonHook hook;
  DDP_ASSIGN_OR_RETURN(
      hook.folder_,
      ScratchFolder::Create(std::filesystem::temp_directory_path(ignored) / "ddp-hook-"));
  const std::string path = hook.path() + "/sitecustomize.py";
  DDP_RETURN_IF_ERROR(WriteFileAtomically(path, path + ".draft", {&kSiteCustomize, 1}));
  return hook;
}

std::string PythonHook::FileOf(pid_t python, absl::string_view kind) const {
  return absl::StrCat(path(), "/", python, ".", kind);
}

std::string PythonHook::Read(pid_t python, absl::string_view kind) const {
  return ReadFile(FileOf(python, kind), 1 << 20).value_or("");
}

bool PythonHook::TakeProgress() {
  std::string counts;
  for (const std::string& name : ListFolder(path())) {
    if (name.ends_with(".count"))
      absl::StrAppend(&counts, ReadSystemFile(absl::StrCat(path(), "/", name)), " ");
  }
  return std::exchange(counts_, counts) != counts;
}

void PythonHook::Ask(const std::vector<pid_t>& commands) {
  if (since_asked_) return;
  since_asked_.emplace();
  signalled_ = false;
  asked_.clear();
  for (const pid_t command : commands) {
    std::vector<pid_t> pythons = DescendantsOf(command);
    pythons.insert(pythons.begin(), command);
    std::erase_if(pythons, [&](pid_t pid) {
      return truncate(FileOf(pid, "dump").c_str(), 0) != 0 || !Handles(pid, StackSignal());
    });
    pythons.resize(std::min(pythons.size(), kMaxPythonsARank));
    for (const pid_t python : pythons) {
      unlink(FileOf(python, "stack").c_str());
      WriteFileAtomically(FileOf(python, "ask"), FileOf(python, "asking"), {}).IgnoreError();
    }
    asked_.emplace_back(command, std::move(pythons));
  }
}

std::optional<std::vector<v1::Stack>> PythonHook::TakeAnswers() {
  if (!since_asked_) return std::nullopt;
  std::vector<pid_t> silent;
  for (const auto& [command, pythons] : asked_) {
    std::ranges::copy_if(pythons, std::back_inserter(silent),
                         [&](pid_t python) { return Read(python, "stack").empty(); });
  }
  if (since_asked_->Seconds() > kSecondsUntilSignal && !std::exchange(signalled_, true)) {
    for (const pid_t python : silent) tgkill(python, python, StackSignal());
  }
  if (!silent.empty() && since_asked_->Seconds() < kSecondsToAnswer) return std::nullopt;
  since_asked_.reset();
  std::vector<v1::Stack> stacks;
  for (const auto& [command, pythons] : asked_) stacks.push_back(StackOf(command, pythons));
  return stacks;
}

// The Python that stands for a rank is the first that has made a collective, or else the first.
v1::Stack PythonHook::StackOf(pid_t command, const std::vector<pid_t>& pythons) const {
  v1::Stack stack;
  stack.set_place(
      absl::StrCat("process ", command, " (",
                   Printable(ReadSystemFile(absl::StrCat("/proc/", command, "/comm"))), "), which ",
                   IsHeld(command) ? "is stopped or waits for a disk" : "gives no Python stack"));
  for (const pid_t python : pythons) {
    std::string text = Read(python, "stack");
    if (text.empty()) text = Read(python, "dump");
    int64_t count = 0;
    const bool counts = !stack.has_collectives() && absl::SimpleAtoi(Read(python, "count"), &count);
    if (counts) stack.set_collectives(count);
    if (counts || python == pythons[0]) Locate(text, stack);
    absl::StrAppend(stack.mutable_text(), "Process ", python, "\n");
    for (const absl::string_view line :
         absl::StrSplit(text.substr(0, kLongestStack), '\n', absl::SkipEmpty()))
      absl::StrAppend(stack.mutable_text(), Printable(line), "\n");
  }
  return stack;
}

}  // namespace ddp
