#include "coordinator/core/bottleneck.h"

#include <algorithm>
#include <vector>

#include <absl/strings/str_format.h>

namespace ddp::coordinator {
namespace {

constexpr double kNotableShare = 0.2;
constexpr double kNotablySlower = 1.4;

double Busy(const v1::Member& member) {
  return member.times().compute_seconds() + member.times().load_seconds();
}

std::string InPipeline(const v1::Job& job, const v1::Member& busiest, double mean_busy) {
  const int stages = job.plan().stages_size();
  if (Busy(busiest) > (1 + kNotableShare) * mean_busy) {
    return absl::StrFormat(
        "an uneven pipeline. Rank %d works %.1f times as long as the mean. Move layers off its "
        "stage with `stages`.",
        busiest.rank(), Busy(busiest) / mean_busy);
  }
  return absl::StrFormat(
      "communication. The %d stages wait for each other while %d micro-batches pass through. Use "
      "more micro-batches, or ddp if the model fits.",
      stages, busiest.times().micro_batches());
}

// Against the fastest, for one micro-batch. Empty if none is notably slower.
std::string Straggler(const v1::Job& job) {
  std::vector<std::pair<double, const v1::Member*>> paces;
  for (const v1::Member& member : job.members()) {
    // The owner of the weights has the update to do besides.
    const bool owns = job.plan().strategy() == "data_parallel" && member.rank() == 0;
    if (member.times().micro_batches() > 0 && Busy(member) > 0 && !owns)
      paces.emplace_back(Busy(member) / static_cast<double>(member.times().micro_batches()),
                         &member);
  }
  if (paces.empty()) return "";
  const auto [fastest, slowest] = std::minmax_element(paces.begin(), paces.end());
  if (slowest->first < kNotablySlower * fastest->first) return "";
  return absl::StrFormat(
      "a straggler. Worker %s takes %.1f times as long for a micro-batch as the fastest. See what "
      "else runs there, or drain it.",
      slowest->second->worker(), slowest->first / fastest->first);
}

}  // namespace

std::string NameBottleneck(const v1::Job& job) {
  double loading = 0;
  double waiting = 0;
  double busy = 0;
  int without_work = 0;
  for (const v1::Member& member : job.members()) {
    loading += member.times().load_seconds();
    waiting += member.times().wait_seconds();
    busy += Busy(member);
    without_work += member.times().micro_batches() == 0 ? 1 : 0;
  }
  const double total = busy + waiting;
  if (!(busy > 0)) return "";
  if (loading > kNotableShare * total && loading > waiting) {
    return absl::StrFormat("input, with %.0f%% of the time. Store smaller samples, or %s.",
                           100 * loading / total,
                           job.attached() ? "raise loader_workers" : "give the workers more cores");
  }
  const bool staged = !job.plan().stages().empty();
  if (std::string straggler = staged ? "" : Straggler(job); !straggler.empty()) return straggler;
  if (waiting < kNotableShare * total) {
    return absl::StrFormat("compute, with %.0f%% of the time. More or faster workers would help.",
                           100 * (busy - loading) / total);
  }
  if (without_work > 0) {
    return absl::StrFormat(
        "idle workers: %d of %d have no micro-batch. Use fewer workers, or more micro-batches.",
        without_work, job.members_size());
  }
  if (staged) {
    const auto less_busy = [](const v1::Member& a, const v1::Member& b) {
      return Busy(a) < Busy(b);
    };
    return InPipeline(job, *std::max_element(job.members().begin(), job.members().end(), less_busy),
                      busy / job.members_size());
  }
  return absl::StrFormat(
      "communication, with %.0f%% of the time. Raise global_batch, or use %s.",
      100 * waiting / total,
      job.plan().strategy() == "data_parallel" ? "strategy: ddp" : "fewer workers");
}

}  // namespace ddp::coordinator
