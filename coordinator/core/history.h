#pragma once

#include <deque>
#include <map>

#include "coordinator/core/paging.h"
#include "ddp/v1/job_service.pb.h"
#include "ddp/v1/stored.pb.h"
#include "ddp/v1/trainer.pb.h"

namespace ddp::coordinator {

// The latest items of a list. Each keeps its number.
template <typename T>
struct Tail {
  Range numbers() const { return {dropped, dropped + std::ssize(items)}; }

  void Add(T item, size_t most) {
    items.push_back(std::move(item));
    for (; items.size() > most; ++dropped) items.pop_front();
  }

  template <typename Request>
  absl::StatusOr<std::string> Page(const Request& request,
                                   google::protobuf::RepeatedPtrField<T>& page) const {
    return FillPage(request, numbers(), [&](int64_t number) {
      *page.Add() = items[number - dropped];
      return true;
    });
  }

  std::deque<T> items;
  int64_t dropped = 0;
};

// What a job leaves behind besides its state, all of bounded size.
struct JobHistory {
  // Moves it out of the row.
  static JobHistory TakeFrom(v1::StoredJob& row);
  void WriteTo(v1::StoredJob& row, int64_t max_lines, int64_t max_bytes) const;

  void AddLine(v1::LogLine line);
  // Drops the oldest lines until the log takes no more memory than that.
  void TrimLog(int64_t max_bytes);

  // From the job's latest progress.
  void AddPoint(const v1::Job& job, double now);

  // Adds the log lines from number `next_line` on, and moves `next_line` past them.
  void ReadLog(int64_t& next_line, v1::JobUpdate& update) const;

  Tail<v1::LogLine> log;
  Tail<v1::Event> events;
  Tail<v1::MetricPoint> points;
  v1::Evaluations validations;
  int64_t log_bytes = 0;
  std::map<std::string, double> charted;  // The last value of each of a script's metrics.
};

}  // namespace ddp::coordinator
