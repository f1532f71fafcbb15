#pragma once

#include <map>

#include "worker/engine/backend/device.h"
#include "worker/engine/data/loader.h"
#include "worker/engine/workload/workload.h"

namespace ddp::engine {

// Times a step's commands one at a time on this host's device, on scratch memory.
class Calibration {
 public:
  // `neighbours` are other CPU devices. They do the same meanwhile, as a host's other workers
  // would.
  static absl::StatusOr<Calibration> Open(Device& device, const Workload& workload,
                                          std::vector<std::unique_ptr<Device>> neighbours);

  // Times the kinds of command in `list` that it has not met yet.
  absl::Status Learn(const CommandList& list);
  double SecondsFor(const Command::Work& work) const { return seconds_.at(KindOf(work)); }
  // Their addresses may come again for other programs.
  void ForgetPrograms();

  double seconds_to_add_a_float() const { return seconds_to_add_; }
  // For one thread, where samples must be decoded.
  double seconds_to_load_a_sample() const { return seconds_to_load_; }

 private:
  using Kind = std::tuple<size_t, const Program*, int64_t>;

  static Kind KindOf(const Command::Work& work);
  absl::Status Reserve(Address end);
  absl::StatusOr<double> Time(Command::Work work);

  Device* device_ = nullptr;
  std::vector<std::unique_ptr<Device>> neighbours_;
  std::unique_ptr<Loader> loader_;
  std::unique_ptr<Feed> feed_;
  std::span<const int64_t> rows_;
  std::map<Kind, double> seconds_;
  double seconds_to_add_ = 0;
  double seconds_to_load_ = 0;
};

}  // namespace ddp::engine
