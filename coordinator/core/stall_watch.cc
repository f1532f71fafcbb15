#include "coordinator/core/stall_watch.h"

#include <algorithm>

#include "common/base/text.h"

namespace ddp::coordinator {
namespace {

constexpr double kPatientSteps = 20;
// A script is only named by default, so it can be named sooner.
constexpr Seconds kShortestForScripts = 30;
constexpr Seconds kShortestForTheEngine = 60;
constexpr Seconds kBeforeTheFirstStep = 600;
// Or a job with a short stall_timeout would never get past its start.
constexpr Seconds kTimeToStart = 120;
constexpr size_t kMaxNamed = 4;

using Entry = std::pair<const Member*, v1::Stack>;

std::string Describe(const std::vector<Entry>& entries) {
  std::string text;
  for (size_t at = 0; at < std::min(entries.size(), kMaxNamed); ++at) {
    const auto& [member, stack] = entries[at];
    absl::StrAppend(&text, at > 0 ? "; " : "",
                    stack.has_rank() ? absl::StrCat("rank ", stack.rank(), " ") : "a trainer ",
                    "(worker ", member->name(), " on ", member->info->hello.host(), ") is at ",
                    stack.place());
  }
  if (entries.size() > kMaxNamed)
    absl::StrAppend(&text, "; and ", entries.size() - kMaxNamed, " more");
  return text;
}

}  // namespace

void StallWatch::Restart(Seconds now) {
  since_ = now;
  has_moved_ = awaits_answers = false;
  asked_at.reset();
}

void StallWatch::OnProgress(Seconds now) {
  if (has_moved_) longest_gap_ = std::max(longest_gap_, now - since_);
  Restart(now);
  has_moved_ = true;
}

Seconds StallWatch::Timeout(const v1::Job& job) const {
  if (job.spec().has_stall_timeout()) return job.spec().stall_timeout();
  const double rate = job.progress().samples_per_second();
  const Seconds step = rate > 0 ? static_cast<double>(job.plan().global_batch()) / rate : 0;
  const Seconds shortest = !job.spec().command().empty() ? kShortestForScripts
                           : job.has_progress()          ? kShortestForTheEngine
                                                         : kBeforeTheFirstStep;
  // A pause that has ended by itself may come again, as an evaluation does.
  return std::max({shortest, kPatientSteps * step, 2 * longest_gap_});
}

bool StallWatch::IsTimeToReplace(const v1::Job& job, bool may_take_long, Seconds now) const {
  if (!job.spec().has_stall_timeout()) return job.spec().command().empty() && !may_take_long;
  const bool is_starting = !has_moved_ && !job.spec().command().empty();
  return !(is_starting || may_take_long) || idle_for(now) > kTimeToStart;
}

std::vector<Entry> StacksOf(const Rendezvous& rendezvous) {
  std::vector<Entry> entries;
  for (const auto& [connection, member] : rendezvous.members()) {
    v1::Stacks answer = member.stacks.value_or(v1::Stacks());
    if (answer.stacks().empty()) {
      v1::Stack& stack = *answer.add_stacks();
      stack.set_place(member.stacks ? "no command, as it waits for the others"
                                    : "an unknown place, as it does not answer");
      stack.set_waits(member.stacks.has_value());
    }
    for (v1::Stack& stack : *answer.mutable_stacks()) {
      stack.set_worker(member.name());
      if (!stack.has_rank() && member.rank) stack.set_rank(*member.rank);
      entries.emplace_back(&member, std::move(stack));
    }
  }
  std::ranges::stable_sort(entries, {}, [](const Entry& entry) {
    return std::pair(!entry.second.has_rank(), entry.second.rank());
  });
  return entries;
}

Blame BlameForStall(const Rendezvous& rendezvous) {
  std::vector<Entry> all = StacksOf(rendezvous);
  if (rendezvous.has_generation())
    std::erase_if(all, [](const Entry& entry) { return !entry.first->rank || entry.first->done; });
  std::vector<Entry> blamed = all;
  int64_t most = 0;
  for (const auto& [member, stack] : all) most = std::max(most, stack.collectives());
  const auto is_behind = [&](const Entry& entry) { return entry.second.collectives() < most; };
  // Ranks that are in different groups begin different numbers of collectives, so waiting counts
  // first.
  const auto is_busy = [](const Entry& entry) { return !entry.second.waits(); };
  if (std::ranges::any_of(blamed, is_busy)) std::erase_if(blamed, std::not_fn(is_busy));
  if (std::ranges::any_of(blamed, is_behind)) {
    std::erase_if(blamed, std::not_fn(is_behind));
  } else if (std::ranges::none_of(blamed, is_busy)) {
    return {.text = (all.size() > 1 ? "the ranks wait for each other: " : "") + Describe(all)};
  }
  Blame blame = {.text = Describe(blamed) +
                         (blamed.size() < all.size() ? ", and the others wait for that" : "")};
  for (const auto& [member, stack] : blamed) {
    if (std::ranges::count(blame.culprits, member) == 0) blame.culprits.push_back(member);
    blame.may_take_long |= stack.may_take_long();
  }
  return blame;
}

}  // namespace ddp::coordinator
