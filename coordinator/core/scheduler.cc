#include "coordinator/core/scheduler.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "common/base/text.h"
#include "common/job/job_check.h"

namespace ddp::coordinator {
namespace {

using WorkerList = std::vector<const WorkerInfo*>;

int PriorityOf(const Job* run) { return run->job().spec().priority(); }

class Scheduler {
 public:
  Scheduler(const std::vector<Offer>& offers, std::map<std::string, Seconds>& last_served,
            EventContext& context)
      : offers_(offers), last_served_(last_served), context_(context) {}

  // An owner's jobs keep their order, and each counts the workers that those before it will have.
  void Order(std::vector<Job*>& jobs) {
    for (const Job* run : jobs) usage_[run->job().owner()] += run->size();
    std::ranges::stable_sort(jobs, std::greater<>(), PriorityOf);
    std::map<std::string, int> claimed = usage_;
    std::unordered_map<const Job*, std::tuple<int64_t, int, Seconds>> keys;
    for (const Job* run : jobs) {
      const std::string& owner = run->job().owner();
      keys[run] = {-int64_t{PriorityOf(run)}, claimed[owner], last_served_[owner]};
      claimed[owner] += std::max(run->min_workers() - run->size(), 0);
    }
    std::ranges::stable_sort(jobs, {}, [&](const Job* run) { return keys.at(run); });
  }

  // A job that must wait keeps what it has gathered from the jobs behind it, so that a large one
  // is not starved. One that the whole cluster is too small for holds up nobody.
  void SecureMinimum(Job& run) {
    const int least = run.min_workers();
    if (!SecureHost(run) || run.size() >= least) return;
    if (least - run.size() > Allowance(run)) {
      return run.OnShortage(
          absl::StrCat("other jobs of ", run.job().owner(), " to end, whose token allows ",
                       Count(run.stored().owner_max_workers(), "worker")),
          false, context_);
    }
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

  // Each turn is the most urgent job's whose owner has the fewest workers, and lasts until another
  // owner has fewer.
  void Grow(std::vector<Job*> jobs) {
    const auto key = [this](const Job* run) {
      return std::pair(-int64_t{PriorityOf(run)}, usage_[run->job().owner()]);
    };
    std::erase_if(jobs, [this](const Job* run) { return !WantsMore(*run); });
    while (!jobs.empty()) {
      const auto next = std::ranges::min_element(jobs, {}, key);
      Job& run = **next;
      int turn = std::min(run.max_workers() - run.size(), Allowance(run));
      for (const Job* rival : jobs) {
        if (PriorityOf(rival) == PriorityOf(&run) && rival->job().owner() != run.job().owner())
          turn = std::min(turn, key(rival).second - key(&run).second + 1);
      }
      WorkerList workers = ChooseFree(run);
      workers.resize(std::min<size_t>(workers.size(), turn));
      Give(run, workers);
      if (workers.empty() || !WantsMore(run)) jobs.erase(next);
    }
  }

  // Moves one worker at a time from an elastic job to that of an owner who has fewer.
  void Even(const std::vector<Job*>& jobs) {
    if (usage_.size() < 2 || !ahead_.empty() || std::ranges::any_of(jobs, &Job::HasLeavers)) return;
    for (const Job* run : jobs) {
      if (!WantsMore(*run)) continue;
      const TakenGpus gpus = run->Gpus();
      for (auto offer = offers_.rbegin(); offer != offers_.rend(); ++offer) {
        const Job* owner = *offer->job;
        const v1::Hello& hello = offer->info->hello;
        if (owner != nullptr && owner->size() > owner->min_workers() && IsOwedBy(*run, *owner, 1) &&
            !owner->HasRefused(offer->info->connection) && run->Accepts(*offer->info) &&
            !gpus.Excludes(hello.device(), hello.host()))
          return Take(*offer, *run);
      }
    }
  }

 private:
  // How many more workers its owner's token allows.
  int Allowance(const Job& run) {
    return run.stored().has_owner_max_workers()
               ? std::max(run.stored().owner_max_workers() - usage_[run.job().owner()], 0)
               : kMaxWorkers;
  }

  bool WantsMore(const Job& run) {
    return run.active() && run.size() >= run.min_workers() && run.size() < run.max_workers() &&
           Allowance(run) > 0 && run.MissingHost().empty();
  }

  // Whether the other's owner would still have no fewer workers, after giving that many up.
  bool IsOwedBy(const Job& run, const Job& other, int workers) {
    return PriorityOf(&run) == PriorityOf(&other) &&
           usage_[other.job().owner()] - workers >= usage_[run.job().owner()] + workers;
  }

  // Returns whether it has a worker on the only host that sees its checkpoint, or needs none.
  bool SecureHost(Job& run) {
    const std::string host = run.MissingHost();
    if (host.empty()) return true;
    for (const Offer& offer : offers_) {
      if (!IsFree(offer) || offer.info->hello.host() != host || !run.Accepts(*offer.info)) continue;
      Give(run, {offer.info});
      return true;
    }
    run.OnShortage(
        absl::StrCat("a free worker on ", host, ", since no other sees its checkpoint of step ",
                     run.stored().checkpoint().step(), ". `ddpctl resume ", run.job().id(),
                     " --force` goes on without those steps"),
        false, context_);
    return false;
  }

  bool IsFree(const Offer& offer) const {
    return *offer.job == nullptr && !held_.contains(offer.info);
  }

  std::string FirstRefusal(const Job& run) const {
    for (const Offer& offer : offers_) {
      if (const std::string why = run.WhyNot(offer.info->hello); !why.empty()) return "; " + why;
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
      ++usage_[run.job().owner()];
      last_served_[run.job().owner()] = context_.now;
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
      if (gpus.Excludes(hello.device(), hello.host()) || owner->HasRefused(offer->info->connection))
        continue;
      if (owner->size() < owner->min_workers()
              ? !ahead_.contains(owner)
              : (PriorityOf(owner) < PriorityOf(&run) || IsOwedBy(run, *owner, missing)) &&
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
      Take(*victims[i], run);
    }
  }

  void Take(const Offer& offer, const Job& run) {
    Job& owner = **offer.job;
    owner.record().Log(
        std::nullopt,
        absl::StrCat("worker ", offer.info->hello.name(), " goes to job ", run.job().id()),
        context_);
    owner.Dismiss(offer.info->connection, /*force=*/false, context_);
    --usage_[owner.job().owner()];
    held_.insert(offer.info);
  }

  const std::vector<Offer>& offers_;
  std::map<std::string, Seconds>& last_served_;
  EventContext& context_;
  std::map<std::string, int> usage_;  // Workers, by owner.
  std::unordered_set<const WorkerInfo*> held_;
  std::unordered_set<const Job*> ahead_;  // Those that wait, as far as the pass has come.
};

}  // namespace

void ScheduleJobs(std::vector<Job*> jobs, const std::vector<Offer>& offers,
                  std::map<std::string, Seconds>& last_served, EventContext& context) {
  std::erase_if(jobs, [](const Job* run) { return !run->active() || run->awaits_its_workers(); });
  Scheduler scheduler(offers, last_served, context);
  scheduler.Order(jobs);
  for (Job* run : jobs) scheduler.SecureMinimum(*run);
  scheduler.Grow(jobs);
  scheduler.Even(jobs);
  for (const Offer& offer : offers) {
    if (*offer.job != nullptr) continue;
    for (Job* run : jobs) {
      if (run->active() && run->size() < run->max_workers())
        run->NoteIfUnlike(offer.info->hello, context);
    }
  }
}

}  // namespace ddp::coordinator
