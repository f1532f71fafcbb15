#pragma once

#include <functional>
#include <string>
#include <vector>

#include <absl/strings/string_view.h>

#include "common/base/stopwatch.h"

namespace ddp {

// Cuts one of a command's streams into printable lines.
class LineCutter {
 public:
  using Emit = std::function<void(const std::string&)>;

  explicit LineCutter(Emit emit) : emit_(std::move(emit)) {}

  void Take(absl::string_view bytes);
  // Emits an unfinished line that looks as if it waits for an answer, such as "(Pdb) ".
  void ShowPrompt();
  // Emits a last line that has no end.
  void Finish();

 private:
  void EmitLine();

  Emit emit_;
  std::string line_;
  bool overwriting_ = false;  // After a carriage return.
  Stopwatch since_line_;
  Stopwatch since_bytes_;
};

// Holds back a Python traceback in a command's standard error, until it is known whether the
// command dies of it, and whether it only says that a peer died first.
class TracebackFilter {
 public:
  explicit TracebackFilter(LineCutter::Emit emit) : emit_(std::move(emit)) {}

  void Take(const std::string& line);
  // Call it now and then while the command lives.
  void ReleaseIfOld();
  void Release();

  const std::vector<std::string>& held() const { return held_; }
  // The exception's first line, or else the last line of all.
  const std::string& summary() const { return summary_; }
  bool blames_a_peer() const;

 private:
  LineCutter::Emit emit_;
  std::vector<std::string> held_;
  Stopwatch since_held_;
  std::string summary_;
  std::string message_;  // The summary, and what followed it.
  bool in_frames_ = false;
};

}  // namespace ddp
