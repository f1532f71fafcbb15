#pragma once

#include "coordinator/core/rendezvous.h"

namespace ddp::coordinator {

// Times a job's progress, and says when there has been none for too long.
class StallWatch {
 public:
  // The job has a new generation, or nothing to do.
  void Restart(Seconds now);
  void OnProgress(Seconds now);

  Seconds idle_for(Seconds now) const { return now - since_; }
  Seconds Timeout(const v1::Job& job) const;
  // Whether a rank that holds the job up by now is to be replaced.
  bool IsTimeToReplace(const v1::Job& job, bool may_take_long, Seconds now) const;

  // When the members were last asked where they are, within this stall.
  std::optional<Seconds> asked_at;
  bool awaits_answers = false;

 private:
  Seconds since_ = 0;
  Seconds longest_gap_ = 0;
  bool has_moved_ = false;  // Since Restart.
};

// The members' answers, in the order of their ranks. One that gave none has an entry that says so.
std::vector<std::pair<const Member*, v1::Stack>> StacksOf(const Rendezvous& rendezvous);

struct Blame {
  std::vector<const Member*> culprits;  // None if they all wait for each other.
  std::string text;
  bool may_take_long = false;
};
Blame BlameForStall(const Rendezvous& rendezvous);

}  // namespace ddp::coordinator
