#include "worker/train/calibration.h"

#include <numeric>

#include "common/stopwatch.h"

namespace ddp {

absl::StatusOr<Calibration> Calibration::Open(Device& device, const Workload& workload) {
  Calibration calibration;
  calibration.device_ = &device;
  Batch batch = {std::vector<int64_t>(std::min(workload.micro_batch, workload.train().size())), 0};
  workload.schedule.SamplesAt(0, 0, batch.samples);
  const int64_t samples = std::ssize(batch.samples);
  DDP_ASSIGN_OR_RETURN(calibration.loader_, Loader::Open(workload.train(), samples, 1));
  DDP_ASSIGN_OR_RETURN(calibration.feed_, device.OpenFeed(calibration.loader_->table(), samples));
  const Stopwatch watch;
  DDP_ASSIGN_OR_RETURN(calibration.rows_, calibration.loader_->Take(batch));
  calibration.seconds_to_load_ = watch.Seconds() / static_cast<double>(samples);

  DDP_ASSIGN_OR_RETURN(const int64_t free, device.FreeBytes());
  const int64_t floats = std::min({workload.model.trained_size(), int64_t{1} << 24, free / 16});
  DDP_RETURN_IF_ERROR(device.Reserve(2 * floats));
  DDP_ASSIGN_OR_RETURN(const double seconds, calibration.Time(AddVectors{0, 0, floats, floats}));
  calibration.seconds_to_add_ = seconds / static_cast<double>(floats);
  return calibration;
}

Calibration::Kind Calibration::KindOf(const Command::Work& work) {
  if (const auto* run = std::get_if<RunProgram>(&work))
    return {work.index(), run->program, run->part.first * 3 + static_cast<int>(run->direction)};
  if (const auto* add = std::get_if<AddVectors>(&work)) return {work.index(), nullptr, add->count};
  if (const auto* squares = std::get_if<SquareSums>(&work))
    return {work.index(), nullptr, std::ssize(*squares->chunks)};
  const auto* update = std::get_if<Update>(&work);
  return {work.index(), nullptr, update == nullptr ? 0 : std::ssize(*update->chunks)};
}

void Calibration::ForgetPrograms() {
  std::erase_if(seconds_,
                [](const auto& entry) { return std::get<const Program*>(entry.first) != nullptr; });
}

absl::Status Calibration::Learn(const Script& script) {
  bool reserved = false;
  for (const Command& command : script.commands) {
    if (std::holds_alternative<Exchange>(command.work) || seconds_.contains(KindOf(command.work)))
      continue;
    if (!std::exchange(reserved, true)) {
      DDP_RETURN_IF_ERROR(device_->Reserve(script.end));
      // Pages that were never written are all one page, which reads faster than memory does.
      const std::vector<float> zeros(1 << 16);
      for (Address at = 0; at < script.end; at += std::ssize(zeros))
        DDP_RETURN_IF_ERROR(device_->Write(
            at, std::span(zeros).first(std::min(std::ssize(zeros), script.end - at))));
    }
    DDP_ASSIGN_OR_RETURN(seconds_[KindOf(command.work)], Time(command.work));
  }
  return absl::OkStatus();
}

// The median, without a first run that warms up.
absl::StatusOr<double> Calibration::Time(Command::Work work) {
  constexpr size_t kFewestRuns = 3;
  auto* run = std::get_if<RunProgram>(&work);
  const double enough = run != nullptr ? 0.6 : 0.03;
  if (run != nullptr) run->first_sample = 0;
  DDP_ASSIGN_OR_RETURN(const auto routine,
                       device_->Record({feed_.get(), {{.work = std::move(work)}}}));
  std::vector<double> times;
  for (const Stopwatch all; times.size() <= kFewestRuns || all.Seconds() < enough;) {
    const Stopwatch watch;
    DDP_RETURN_IF_ERROR(routine->Launch(rows_, {{}, 0, 1, 1}));
    DDP_RETURN_IF_ERROR(device_->Collect().status());
    times.push_back(watch.Seconds());
  }
  std::sort(times.begin() + 1, times.end());
  return times[(times.size() + 1) / 2];
}

}  // namespace ddp
