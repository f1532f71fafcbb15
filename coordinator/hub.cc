#include "coordinator/hub.h"

#include <spdlog/spdlog.h>

#include "common/text.h"

namespace ddp {

using Duration = std::chrono::duration<Seconds>;

Hub::Hub(Seconds heartbeat_timeout, Store store, StoredCluster stored)
    : start_time_(Duration(std::chrono::system_clock::now().time_since_epoch()).count()),
      store_(std::move(store)),
      cluster_(heartbeat_timeout, std::move(stored), Now()) {}

// Setting the system's clock must not look like a silence.
Seconds Hub::Now() const {
  return start_time_ + Duration(std::chrono::steady_clock::now() - started_).count();
}

void Hub::Apply(const std::function<void(Cluster&, Turn&)>& event) {
  const std::lock_guard lock(mutex_);
  Turn turn = {.now = Now()};
  event(cluster_, turn);
  if (const absl::Status stored = store_.Apply(turn.effects); !stored.ok()) {
    // Going on would promise what a restart forgets. Training does not need us meanwhile.
    spdlog::error("{}", Printable(stored.message()));
    std::_Exit(1);
  }
  deliver_(turn.effects);
  for (const std::string& note : turn.effects.notes) spdlog::info("{}", Printable(note));
  if (turn.effects.jobs_changed) jobs_changed_.notify_all();
}

v1::ClusterStatus Hub::Status() {
  const std::lock_guard lock(mutex_);
  return cluster_.Status();
}

absl::StatusOr<v1::JobUpdate> Hub::AwaitUpdate(const std::string& id, Cursor& cursor,
                                               std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  absl::StatusOr<const JobRun*> run;
  const bool news = jobs_changed_.wait_for(lock, patience, [&] {
    run = cluster_.Find(id);
    return !run.ok() || (*run)->revision() != cursor.revision;
  });
  DDP_RETURN_IF_ERROR(run.status());
  v1::JobUpdate update;
  if (news) (*run)->Describe(cursor.next_line, update);
  cursor.revision = (*run)->revision();
  return update;
}

}  // namespace ddp
