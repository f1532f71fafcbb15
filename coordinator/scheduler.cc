#include "coordinator/scheduler.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "common/text.h"

namespace ddp {
namespace {

using Seats = std::vector<const Seat*>;

int PriorityOf(const JobRun* run) { return run->job().spec().priority(); }

class Scheduler {
 public:
  Scheduler(const std::vector<Offer>& offers, Turn& turn) : offers_(offers), turn_(turn) {}

  // A job that must wait keeps what it has gathered from the jobs behind it, so that a large one
  // is not starved. One that the whole cluster is too small for holds up nobody.
  void SecureMinimum(JobRun& run) {
    const int least = run.least_workers();
    if (run.size() >= least) return;
    const Seats possible = Choose(run, [](const Offer&) { return true; });
    if (std::ssize(possible) < least) {
      const bool differ = std::ssize(offers_) >= least;

      return run.OnShortage(absl::StrCat(Count(least, "worker"),
                                         differ ? " with one fingerprint and the right device" : "",
                                         differ && !run.job().spec().command().empty()
                                             ? ", started with --allow-commands"
                                             : "",
                                         "; the cluster has ", possible.size()),
                            true, turn_);
    }
    const int missing = least - run.size();
    Seats seats = Choose(run, [&](const Offer& offer) { return IsFree(offer); });
    if (run.has_begun() || std::ssize(seats) >= missing) {
      seats.resize(std::min<size_t>(seats.size(), missing));
      Give(run, seats);
    }
    if (run.size() >= least) return;
    run.OnShortage(absl::StrCat(Count(least, "free worker"), "; ",
                                (run.has_begun() ? run.size() : seats.size()), " of ",
                                possible.size(), " can be had now"),
                   false, turn_);
    ahead_.insert(&run);
    held_.insert(seats.begin(), seats.end());
    MakeRoom(run, missing - static_cast<int>(seats.size()), {possible.begin(), possible.end()});
  }

  void Grow(JobRun& run) {
    if (run.size() < run.least_workers() || run.size() >= run.most_workers()) return;
    Seats seats = Choose(run, [&](const Offer& offer) { return IsFree(offer); });
    seats.resize(std::min<size_t>(seats.size(), run.most_workers() - run.size()));
    Give(run, seats);
  }

 private:
  bool IsFree(const Offer& offer) const {
    return *offer.job == nullptr && !held_.contains(offer.seat);
  }

  template <typename Filter>
  Seats Choose(const JobRun& run, const Filter& filter) const {
    Seats candidates;
    for (const Offer& offer : offers_) {
      if (filter(offer) && run.Accepts(*offer.seat)) candidates.push_back(offer.seat);
    }
    return Place(run.job().spec(), candidates);
  }

  void Give(JobRun& run, const Seats& seats) {
    const std::unordered_set<const Seat*> chosen(seats.begin(), seats.end());
    for (const Offer& offer : offers_) {
      if (!chosen.contains(offer.seat)) continue;
      *offer.job = &run;
      run.Add(*offer.seat, turn_);
    }
  }

  // Takes workers from less urgent jobs that are above their minimum, if that yields enough. Jobs
  // that wait further back give up theirs too, or two could each hold what the other lacks.
  void MakeRoom(const JobRun& run, int missing, const std::unordered_set<const Seat*>& possible) {
    std::unordered_map<const JobRun*, int> taken;
    std::vector<const Offer*> victims;
    for (auto offer = offers_.rbegin(); offer != offers_.rend(); ++offer) {
      const JobRun* owner = *offer->job;
      if (owner == nullptr || owner == &run || held_.contains(offer->seat) ||
          !possible.contains(offer->seat))
        continue;
      if (owner->IsLeaving(offer->seat->connection)) {
        if (missing-- > 0) held_.insert(offer->seat);
      } else if (owner->size() < owner->least_workers()
                     ? !ahead_.contains(owner)
                     : PriorityOf(owner) < PriorityOf(&run) &&
                           owner->size() - taken[owner]++ > owner->least_workers()) {
        victims.push_back(&*offer);
      }
    }
    if (std::ssize(victims) < missing) return;
    std::stable_sort(victims.begin(), victims.end(), [](const Offer* a, const Offer* b) {
      return PriorityOf(*a->job) < PriorityOf(*b->job);
    });
    for (int i = 0; i < missing; ++i) {
      JobRun& owner = **victims[i]->job;
      owner.Log(
          std::nullopt,
          absl::StrCat("worker ", victims[i]->seat->hello.name(), " goes to job ", run.job().id()),
          turn_);
      owner.Dismiss(victims[i]->seat->connection, turn_);
      held_.insert(victims[i]->seat);
    }
  }

  const std::vector<Offer>& offers_;
  Turn& turn_;
  std::unordered_set<const Seat*> held_;
  std::unordered_set<const JobRun*> ahead_;  // Those that wait, as far as the pass has come.
};

}  // namespace

void ScheduleJobs(std::vector<JobRun*> jobs, const std::vector<Offer>& offers, Turn& turn) {
  std::erase_if(jobs,
                [](const JobRun* run) { return !run->active() || run->awaits_its_workers(); });
  std::stable_sort(jobs.begin(), jobs.end(),
                   [](const JobRun* a, const JobRun* b) { return PriorityOf(a) > PriorityOf(b); });
  Scheduler scheduler(offers, turn);
  for (JobRun* run : jobs) scheduler.SecureMinimum(*run);
  for (JobRun* run : jobs) {
    if (run->active()) scheduler.Grow(*run);
  }
}

}  // namespace ddp
