#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "ddp/v1/stored.pb.h"
#include "ddp/v1/worker.pb.h"

namespace ddp::coordinator {

// One worker stream. Never reused.
using ConnectionId = uint64_t;

// Seconds since 1970, from a clock that never goes back.
using Seconds = double;

// What the state machine asks its shell to do.
struct Effects {
  struct Send {
    ConnectionId connection;
    v1::CoordinatorMessage message;
  };
  struct Close {
    ConnectionId connection;
    absl::Status reason;
  };

  v1::TrainerCommand& CommandFor(ConnectionId connection) {
    return *sends.emplace_back(Send{connection, {}}).message.mutable_command();
  }

  std::vector<v1::StoredJob> stores;
  std::vector<int64_t> forgotten_jobs;
  std::vector<std::pair<std::string, v1::Worker::State>> cordons;  // `idle` lifts one.
  std::vector<Send> sends;
  std::vector<Close> closes;
  std::vector<v1::Event> events;
  std::vector<std::string> notes;  // For the coordinator's log.
  bool jobs_changed = false;
};

// What every event comes with.
struct EventContext {
  Seconds now = 0;
  Effects effects;

  const v1::Event& Announce(v1::Event::Kind kind, const std::string& job_id,
                            const std::string& worker, const std::string& text) {
    v1::Event& event = effects.events.emplace_back();
    event.set_time(now);
    event.set_kind(kind);
    event.set_job_id(job_id);
    event.set_worker(worker);
    event.set_text(text);
    return event;
  }
};

}  // namespace ddp::coordinator
