#include "worker/engine/backend/cpu/takeovers.h"

#include "worker/engine/graph/memory_plan.h"
#include "worker/runtime/comm/shm/doorbell.h"
#include "worker/runtime/comm/whereabouts.h"

namespace ddp::engine::cpu {
namespace {

constexpr int kMaxOfferingStreams = 16;
constexpr size_t kMaxOfferedRows = 2048;

enum Progress : uint64_t { kWithdrawn, kOffered, kTaken, kDone, kProgressCount };

}  // namespace

// A board has the slots, and then their sums.
struct Takeovers::Slot {
  float* sums() {
    return reinterpret_cast<float*>(reinterpret_cast<std::byte*>(this) + sums_distance);
  }

  runtime::Doorbell doorbell;
  std::atomic<uint64_t> state;  // The step, times kProgressCount, plus the progress.
  std::atomic<double> seconds_to_spare;
  std::atomic<int64_t> row_count;
  // These stay as they are from the offer until it has ended.
  uint32_t micro_batch;
  int64_t sums_distance;
  int64_t rows[kMaxOfferedRows];
};

Takeovers::Slot* Takeovers::SlotOf(int rank, int stream) const {
  return reinterpret_cast<Slot*>(group_.BoardOf(rank).data()) + stream;
}

bool Takeovers::Offer(int stream, uint32_t micro_batch, std::span<const int64_t> rows,
                      int64_t sums_size) {
  const int64_t bytes = RoundUp(sums_size, kAlignment) * int64_t{sizeof(float)};
  const int64_t start = kMaxOfferingStreams * int64_t{sizeof(Slot)} + stream * bytes;
  if (stream >= kMaxOfferingStreams || rows.size() > kMaxOfferedRows ||
      start + bytes > std::ssize(group_.BoardOf(group_.rank())))
    return false;
  Slot& slot = *SlotOf(group_.rank(), stream);
  slot.micro_batch = micro_batch;
  slot.sums_distance = start - stream * int64_t{sizeof(Slot)};
  slot.row_count = std::ssize(rows);
  std::copy(rows.begin(), rows.end(), slot.rows);
  slot.state = step_ * kProgressCount + kOffered;
  return true;
}

// The first of those ahead is under way. It may be nearly done, but this thread has been slow.
void Takeovers::Forecast(int stream, int64_t ahead, double seconds) {
  SlotOf(group_.rank(), stream)->seconds_to_spare = (static_cast<double>(ahead) + 0.25) * seconds;
}

const float* Takeovers::Withdraw(int stream) {
  Slot& slot = *SlotOf(group_.rank(), stream);
  const uint64_t base = step_ * kProgressCount;
  if (uint64_t offered = base + kOffered;
      slot.state.compare_exchange_strong(offered, base + kWithdrawn))
    return nullptr;
  const runtime::Doing doing("waiting for a micro-batch that another thread took over", -1,
                             runtime::Doing::kWaitForRanks);
  const std::stop_callback wake(group_.over(), [&] { slot.doorbell.Ring(); });
  slot.doorbell.Await([&] { return slot.state == base + kDone || group_.over().stop_requested(); },
                      /*may_spin=*/false);
  return slot.state == base + kDone ? slot.sums() : nullptr;
}

bool Takeovers::Help(int64_t rows, double seconds,
                     const std::function<void(const Task&)>& compute) {
  const uint64_t base = step_ * kProgressCount;
  const Range neighbours = group_.host_ranks();
  for (auto rank = static_cast<int>(neighbours.first); rank < neighbours.end; ++rank) {
    for (int stream = 0; stream < kMaxOfferingStreams; ++stream) {
      Slot& slot = *SlotOf(rank, stream);
      uint64_t state = slot.state;
      if (state == 0) break;  // Later streams have no more micro-batches than this one.
      if (state != base + kOffered || slot.row_count != rows || slot.seconds_to_spare < seconds ||
          !slot.state.compare_exchange_strong(state, base + kTaken))
        continue;
      compute({slot.micro_batch, {slot.rows, static_cast<size_t>(rows)}, slot.sums()});
      slot.state = base + kDone;
      slot.doorbell.Ring();
      return true;
    }
  }
  return false;
}

}  // namespace ddp::engine::cpu
