#include "worker/engine/tools/step_model.h"

#include <deque>
#include <map>
#include <utility>

namespace ddp::engine {
namespace {

class Player {
 public:
  Player(const std::vector<CommandList>& lists, const StepCosts& costs)
      : lists_(lists), costs_(costs), ranks_(lists.size()) {}

  StepTime Run() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
        while (ranks_[rank].ends.size() < lists_[rank].commands.size() && Advance(rank, moved))
          moved = true;
      }
    }
    StepTime time;
    for (const Rank& rank : ranks_) {
      for (const auto& [index, stream] : rank.streams) {
        time.step = std::max(time.step, stream.free_at);
        time.longest_work = std::max(time.longest_work, stream.work);
        time.all_work += stream.work;
      }
    }
    return time;
  }

 private:
  struct Stream {
    double free_at = 0;
    double work = 0;
  };
  struct Rank {
    std::vector<double> ends;  // Of the commands so far.
    std::map<int, Stream> streams;
    bool announced = false;
  };
  // For each transfer between two ranks, when its sender or its receiver was ready.
  using Arrivals = std::map<std::pair<int, int>, std::deque<double>>;

  bool Advance(int number, bool& moved) {
    Rank& rank = ranks_[number];
    const Command& command = lists_[number].commands[rank.ends.size()];
    Stream& stream = rank.streams[command.stream];
    double start = stream.free_at;
    for (const int earlier : command.after) start = std::max(start, rank.ends[earlier]);
    if (const auto* exchange = std::get_if<Exchange>(&command.work)) {
      if (!std::exchange(rank.announced, true)) {
        for (const Transfer& send : exchange->sends) senders_[{number, send.peer}].push_back(start);
        for (const Transfer& receive : exchange->receives)
          receivers_[{number, receive.peer}].push_back(start);
        moved = true;
      }
      if (!AllThere(number, exchange->sends, receivers_) ||
          !AllThere(number, exchange->receives, senders_))
        return false;
      rank.announced = false;
      const double sent = Take(number, exchange->sends, receivers_, start);
      const double received = Take(number, exchange->receives, senders_, start);
      stream.free_at = start + costs_.latency +
                       costs_.seconds_a_byte *
                           (costs_.both_ways_at_once ? std::max(sent, received) : sent + received);
    } else {
      const double seconds = costs_.seconds(command.work);
      stream.free_at = start + seconds;
      stream.work += seconds;
    }
    rank.ends.push_back(stream.free_at);
    return true;
  }

  static bool AllThere(int rank, const std::vector<Transfer>& transfers, Arrivals& peers) {
    std::map<int, size_t> wanted;
    return std::all_of(transfers.begin(), transfers.end(), [&](const Transfer& transfer) {
      return ++wanted[transfer.peer] <= peers[{transfer.peer, rank}].size();
    });
  }

  // Returns their bytes, and moves `start` to when the last peer was ready.
  static double Take(int rank, const std::vector<Transfer>& transfers, Arrivals& peers,
                     double& start) {
    double bytes = 0;
    for (const Transfer& transfer : transfers) {
      std::deque<double>& arrivals = peers[{transfer.peer, rank}];
      start = std::max(start, arrivals.front());
      arrivals.pop_front();
      bytes += static_cast<double>(transfer.bytes);
    }
    return bytes;
  }

  const std::vector<CommandList>& lists_;
  const StepCosts& costs_;
  std::vector<Rank> ranks_;
  Arrivals senders_;
  Arrivals receivers_;
};

}  // namespace

StepTime PlayStep(const std::vector<CommandList>& lists, const StepCosts& costs) {
  return Player(lists, costs).Run();
}

}  // namespace ddp::engine
