#include "coordinator/core/scheduler.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "common/base/text.h"

namespace ddp::coordinator {
namespace {

using WorkerList = std::vector<const WorkerInfo*>;

int PriorityOf(const Job* run) { return run->job().spec().priority(); }

class Scheduler {
 public:
  Scheduler(const std::vector<Offer>& offers, EventContext& context)
      : offers_(offers), context_(context) {}

  // A job that must wait keeps what it has gathered from the jobs behind it, so that a large one
  // is not starved. One that the whole cluster is too small for holds up nobody.
  void SecureMinimum(Job& run) {
    const int least = run.min_workers();
    if (run.size() >= least) return;
    const WorkerList pool = BestPool(run.job().spec(), Accepted(run));
    const int64_t possible = std::ssize(OneOfEachGpu(pool));
    const bool shares_gpus = possible < std::ssize(pool);
    if (possible < least) {
      const bool differ = std::ssize(offers_) >= least && std::ssize(pool) < least;

      return run.OnShortage(
          absl::StrCat(
              Count(least, "worker"), differ ? " with one fingerprint and the right device" : "",
              differ && !run.job().spec().command().empty() ? ", started with --allow-commands"
                                                            : "",
              "; the cluster has ", possible, shares_gpus ? kMigCountsOnce : "",
              shares_gpus ? ". Ask for fewer workers, or add a GPU" : "", FirstRefusal(run)),
          true, context_);
    }
    const int missing = least - run.size();
    WorkerList workers = ChooseFree(run);
    if (run.has_begun() || std::ssize(workers) >= missing) {
      workers.resize(std::min<size_t>(workers.size(), missing));
      Give(run, workers);
    }
    if (run.size() >= least) return;
    run.OnShortage(absl::StrCat(Count(least, "free worker"), "; ",
                                (run.has_begun() ? run.size() : workers.size()), " of ", possible,
                                " can be had now", shares_gpus ? kMigCountsOnce : ""),
                   false, context_);
    ahead_.insert(&run);
    held_.insert(workers.begin(), workers.end());
    TakenGpus gpus = run.Gpus();
    for (const WorkerInfo* info : workers) gpus.Take(info->hello.device(), info->hello.host());
    MakeRoom(run, missing - static_cast<int>(workers.size()), {pool.begin(), pool.end()}, gpus);
  }

  void Grow(Job& run) {
    if (run.size() < run.min_workers() || run.size() >= run.max_workers()) return;
    WorkerList workers = ChooseFree(run);
    workers.resize(std::min<size_t>(workers.size(), run.max_workers() - run.size()));
    Give(run, workers);
  }

 private:
  bool IsFree(const Offer& offer) const {
    return *offer.job == nullptr && !held_.contains(offer.info);
  }

  std::string FirstRefusal(const Job& run) const {
    for (const Offer& offer : offers_) {
      if (const std::string why = run.WhyUnlike(offer.info->hello); !why.empty()) return "; " + why;
    }
    return "";
  }

  WorkerList Accepted(const Job& run) const {
    WorkerList workers;
    for (const Offer& offer : offers_) {
      if (run.Accepts(*offer.info)) workers.push_back(offer.info);
    }
    return workers;
  }

  WorkerList ChooseFree(const Job& run) const {
    const TakenGpus gpus = run.Gpus();
    WorkerList candidates;
    for (const Offer& offer : offers_) {
      const v1::Hello& hello = offer.info->hello;
      if (IsFree(offer) && run.Accepts(*offer.info) && !gpus.Excludes(hello.device(), hello.host()))
        candidates.push_back(offer.info);
    }
    return Place(run.job().spec(), candidates);
  }

  void Give(Job& run, const WorkerList& workers) {
    const std::unordered_set<const WorkerInfo*> chosen(workers.begin(), workers.end());
    for (const Offer& offer : offers_) {
      if (!chosen.contains(offer.info)) continue;
      *offer.job = &run;
      run.Add(*offer.info, context_);
    }
  }

  // Takes workers from less urgent jobs that are above their minimum, if that yields enough. Jobs
  // that wait further back give up theirs too, or two could each hold what the other lacks.
  void MakeRoom(const Job& run, int missing, const std::unordered_set<const WorkerInfo*>& pool,
                TakenGpus& gpus) {
    std::vector<const Offer*> staying;
    for (auto offer = offers_.rbegin(); offer != offers_.rend(); ++offer) {
      const Job* owner = *offer->job;
      if (owner == nullptr || owner == &run || held_.contains(offer->info) ||
          !pool.contains(offer->info))
        continue;
      const v1::Hello& hello = offer->info->hello;
      if (!owner->IsLeaving(offer->info->connection)) {
        staying.push_back(&*offer);
      } else if (gpus.Take(hello.device(), hello.host()) && missing-- > 0) {
        held_.insert(offer->info);
      }
    }
    std::unordered_map<const Job*, int> taken;
    std::vector<const Offer*> victims;
    for (const Offer* offer : staying) {
      const Job* owner = *offer->job;
      const v1::Hello& hello = offer->info->hello;
      if (gpus.Excludes(hello.device(), hello.host())) continue;
      if (owner->size() < owner->min_workers()
              ? !ahead_.contains(owner)
              : PriorityOf(owner) < PriorityOf(&run) &&
                    owner->size() - taken[owner]++ > owner->min_workers()) {
        gpus.Take(hello.device(), hello.host());
        victims.push_back(offer);
      }
    }
    if (std::ssize(victims) < missing) return;
    std::stable_sort(victims.begin(), victims.end(), [](const Offer* a, const Offer* b) {
      return PriorityOf(*a->job) < PriorityOf(*b->job);
    });
    for (int i = 0; i < missing; ++i) {
      Job& owner = **victims[i]->job;
      owner.record().Log(
          std::nullopt,
          absl::StrCat("worker ", victims[i]->info->hello.name(), " goes to job ", run.job().id()),
          context_);
      owner.Dismiss(victims[i]->info->connection, context_);
      held_.insert(victims[i]->info);
    }
  }

  const std::vector<Offer>& offers_;
  EventContext& context_;
  std::unordered_set<const WorkerInfo*> held_;
  std::unordered_set<const Job*> ahead_;  // Those that wait, as far as the pass has come.
};

}  // namespace

void ScheduleJobs(std::vector<Job*> jobs, const std::vector<Offer>& offers, EventContext& context) {
  std::erase_if(jobs, [](const Job* run) { return !run->active() || run->awaits_its_workers(); });
  std::stable_sort(jobs.begin(), jobs.end(),
                   [](const Job* a, const Job* b) { return PriorityOf(a) > PriorityOf(b); });
  Scheduler scheduler(offers, context);
  for (Job* run : jobs) scheduler.SecureMinimum(*run);
  for (Job* run : jobs) {
    if (run->active()) scheduler.Grow(*run);
  }
  for (const Offer& offer : offers) {
    if (*offer.job != nullptr) continue;
    for (Job* run : jobs) {
      if (run->active() && run->size() < run->max_workers())
        run->NoteIfUnlike(offer.info->hello, context);
    }
  }
}

}  // namespace ddp::coordinator
