// What differs for a job that runs a command.

#include <algorithm>

#include "common/job/job_check.h"
#include "coordinator/core/job.h"

namespace ddp::coordinator {
namespace {

constexpr int64_t kFolderPartBytes = 1 << 20;

}  // namespace

// Like torchrun, we do not assume that a script can be started again.
int JobRun::MostRestarts() const {
  if (job().spec().has_max_restarts()) return job().spec().max_restarts();
  return RestartsAll() ? 0 : kUsualRestarts;
}

void JobRun::OnCommandEvent(Member& member, const v1::TrainerEvent& event, EventContext& context) {
  if (const int64_t offset = event.wants_folder();
      event.has_wants_folder() && offset >= 0 && offset < folder_bytes()) {
    v1::FolderPart& part =
        *context.effects.CommandFor(member.info->connection).mutable_folder_part();
    part.set_offset(offset);
    part.set_content(folder_.substr(offset, kFolderPartBytes));
  } else if (event.attached() && RestartsAll()) {
    mutable_job().set_attached(true);
    mutable_job().set_exact(true);  // Until its plan says otherwise.
    Changed(context, true);
  } else if (event.done() && job().attached()) {
    Fail(Who(member) + " exited without creating a ddpctl.Job. Every rank must create one.",
         context);
  } else if (event.done() && member.rank && event.generation() == job().generation()) {
    member.done = true;
    const auto is_done = [&](ConnectionId rank) { return members_.at(rank).done; };
    if (!broken_ && std::all_of(ranks_.begin(), ranks_.end(), is_done))
      Decide(v1::Job::succeeded, "", context);
  }
}

void JobRun::RestartAll(const std::string& cause, EventContext& context) {
  broken_ = true;
  if (first_cause_.empty()) first_cause_ = cause;
  if (++restarts_ > MostRestarts()) return Fail(first_cause_, context);
  Announce(v1::Event::fault, nullptr,
           absl::StrCat(cause, "; restart ", restarts_, " of ", MostRestarts()), context);
}

// After the coordinator's restart, a generation whose ranks have all come back just goes on.
void JobRun::RejoinRanks() {
  std::map<std::string, ConnectionId> running;
  for (const auto& [connection, member] : members_) {
    if (member.has_state && !member.leaving) running[member.info->hello.name()] = connection;
  }
  const auto is_back = [&](const v1::Member& listed) { return running.contains(listed.worker()); };
  if (job().members().empty() ||
      !std::all_of(job().members().begin(), job().members().end(), is_back))
    return;
  for (const v1::Member& listed : job().members()) {
    ranks_.push_back(running.at(listed.worker()));
    members_.at(ranks_.back()).rank = listed.rank();
  }
  broken_ = false;
}

}  // namespace ddp::coordinator
