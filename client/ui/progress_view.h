#pragma once

#include <chrono>
#include <set>
#include <string>

#include "ddp/v1/job.pb.h"

namespace ddp {

// Narrates a running job: one bar that redraws itself on a terminal, plain lines elsewhere.
class ProgressView {
 public:
  explicit ProgressView(int fd);
  // Erases the bar.
  ~ProgressView() { Write(""); }

  // Of `log`, it shows a command's output, warnings, and what the coordinator says once training
  // has begun.
  void Show(const v1::Job& job, const google::protobuf::RepeatedPtrField<v1::LogLine>& log);

 private:
  void ShowProgress(const std::string& line, int64_t count, int64_t total);
  void DrawBar(const std::string& line, int64_t count, int64_t total);
  // Replaces the bar, if there is one.
  void Write(const std::string& text);

  int output_fd_;  // For a command's own output; the narration then moves to standard error.
  int fd_;
  bool terminal_;
  bool bar_drawn_ = false;
  bool plan_shown_ = false;
  bool started_ = false;  // A command.
  std::string waiting_for_;
  int64_t step_shown_ = 0;
  std::set<std::string> logged_;  // Warnings that came before the plan.
  std::chrono::steady_clock::time_point next_line_time_;
};

}  // namespace ddp
