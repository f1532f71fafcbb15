#pragma once

#include <vector>

#include "worker/runtime/comm/reduce_plan.h"

namespace ddp::runtime {

// A rank with several subtrees has more summands to send than the others. To even that out, they
// pass on parts of its finished slice for it. Only copies move, so the sum keeps its bits.
class Relays {
 public:
  static constexpr int kParts = 3;  // Of each slice.

  // `via` gets the part from `owner` itself, and sends it on in the next round.
  struct Relay {
    int owner = 0;
    int via = 0;
    int to = 0;
    int part = 0;
  };

  explicit Relays(const Subtrees& subtrees);

  const std::vector<Relay>& all() const { return all_; }
  // The parts of its slice that `owner` still sends to `to`.
  Range DirectParts(int owner, int to) const;

 private:
  bool Add(int owner, int via);

  int ranks_ = 0;
  std::vector<Relay> all_;
};

}  // namespace ddp::runtime
