// What a Job does when its ranks are alive but get nowhere.

#include <algorithm>

#include <absl/strings/str_join.h>

#include "common/base/text.h"
#include "common/net/endpoint.h"
#include "coordinator/core/job.h"

namespace ddp::coordinator {
namespace {

constexpr Seconds kTimeToAnswer = 2.5;
constexpr Seconds kTimeBetweenQuestions = 10;
constexpr Seconds kTimeForAllCuts = 0.5;
constexpr Seconds kFirstPenalty = 5;
constexpr Seconds kLongestPenalty = 600;

bool CanAnswer(const Rendezvous::Members::value_type& entry) {
  return entry.second.info->hello.protocol() >= kProtocolWithStacks;
}

}  // namespace

void Job::AskWhere(EventContext& context) {
  for (auto& entry : rendezvous_.members()) {
    entry.second.stacks.reset();
    if (CanAnswer(entry)) context.effects.CommandFor(entry.first).set_where(true);
  }
}

bool Job::HasAllStacks() const {
  return std::ranges::all_of(
      members(), [](const auto& entry) { return entry.second.stacks || !CanAnswer(entry); });
}

v1::GetStacksResponse Job::Stacks() const {
  v1::GetStacksResponse all;
  for (auto& [member, stack] : StacksOf(rendezvous_)) *all.add_stacks() = std::move(stack);
  return all;
}

void Job::OnProgress(EventContext& context) {
  if (!job().stall().empty()) {
    record_.mutable_job().clear_stall();
    record_.Log(std::nullopt,
                "progress again, after " + FormatSeconds(watch_.idle_for(context.now)), context);
  }
  watch_.OnProgress(context.now);
  if (job().state() == v1::Job::running) record_.mutable_job().set_seconds_since_progress(0);
  watched_generation_ = job().generation();
}

void Job::WatchProgress(EventContext& context) {
  const bool should_move =
      active() && expected_.empty() && size() > 0 &&
      (job().state() == v1::Job::running || job().state() == v1::Job::starting);
  if (!should_move ||
      std::exchange(watched_generation_, job().generation()) != job().generation()) {
    record_.mutable_job().clear_stall();
    return watch_.Restart(context.now);
  }
  const Seconds idle = watch_.idle_for(context.now);
  record_.mutable_job().set_seconds_since_progress(idle);
  if (idle <= watch_.Timeout(job()) || !std::ranges::all_of(members(), CanAnswer)) return;
  const Seconds since_asked = context.now - watch_.asked_at.value_or(0);
  if (!watch_.asked_at || since_asked > kTimeBetweenQuestions) {
    watch_.asked_at = context.now;
    watch_.awaits_answers = true;
    AskWhere(context);
  } else if (watch_.awaits_answers && (HasAllStacks() || since_asked > kTimeToAnswer)) {
    watch_.awaits_answers = false;
    OnStall(context);
  }
}

void Job::OnStall(EventContext& context) {
  const Blame blame = BlameForStall(rendezvous_);
  const std::string stall = Printable(absl::StrCat(
      "no progress for ", FormatSeconds(watch_.idle_for(context.now)), ": ", blame.text));
  if (job().stall().empty()) {
    record_.Announce(
        v1::Event::fault, blame.culprits.empty() ? "" : blame.culprits[0]->name(),
        absl::StrCat("warning: ", stall, ". `ddpctl stacks ", job().id(), "` shows more"), context);
  }
  record_.mutable_job().set_stall(stall);
  record_.Changed(context, false);
  // One that is leaving has a limit of its own.
  if (HasLeavers() || !watch_.IsTimeToReplace(job(), blame.may_take_long, context.now)) return;
  if (RestartsAll(job())) return RestartAll(stall, context);
  if (blame.culprits.empty()) return OnSetback(stall, context);
  for (const Member* culprit : blame.culprits) {
    v1::Stop& stop = *context.effects.CommandFor(culprit->info->connection).mutable_stop();
    stop.set_kill(true);
    stop.set_reason("it hung, and was replaced after " + stall);
    rendezvous_.MarkDying(rendezvous_.members().at(culprit->info->connection));
  }
}

// The host that most of the reports name stays out for a while. If it is cut off from the
// coordinator too, its heartbeats decide, and a sound host must not go in its place.
bool Job::HandleCuts(EventContext& context) {
  if (cuts_.generation != job().generation()) return false;
  if (context.now - cuts_.since < kTimeForAllCuts) return true;
  std::map<std::string, std::pair<int, int>>
      by_host;  // Its mentions, and its last rank among them.
  std::vector<int> ranks;
  for (const auto& [rank, count] : cuts_.mentions) {
    ranks.push_back(rank);
    const Member* member = rendezvous_.WithRank(rank);
    if (member == nullptr) return false;
    if (member->info->last_seen < cuts_.since) return true;
    auto& [mentions, last_rank] = by_host[member->info->hello.host_id()];
    mentions += count;
    last_rank = rank;
  }
  const auto& [host_id, blame] =
      *std::ranges::max_element(by_host, {}, [](const auto& entry) { return entry.second; });
  CutOffHost& ban = cut_off_[host_id];
  ban.penalty = std::clamp(2 * ban.penalty, kFirstPenalty, kLongestPenalty);
  ban.until = context.now + ban.penalty;
  record_.Announce(v1::Event::fault, "",
                   absl::StrCat("warning: the network carries no packets between ranks ",
                                absl::StrJoin(ranks, " and "), ". The job does without ",
                                rendezvous_.WithRank(blame.second)->info->hello.host(), " for ",
                                FormatSeconds(ban.penalty)),
                   context);
  rendezvous_.Break();
  for (const auto& [connection, member] : members()) {
    if (member.info->hello.host_id() == host_id) Dismiss(connection, /*force=*/true, context);
  }
  return true;
}

}  // namespace ddp::coordinator
