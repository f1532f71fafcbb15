#include "worker/engine/tools/calibration.h"

#include <thread>

#include "common/base/stopwatch.h"

namespace ddp::engine {

absl::StatusOr<Calibration> Calibration::Open(Device& device, const Workload& workload,
                                              std::vector<std::unique_ptr<Device>> neighbours) {
  Calibration calibration;
  calibration.neighbours_ = std::move(neighbours);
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
  const int64_t floats = std::min({workload.model.trained_size(), int64_t{1} << 24,
                                   free / 16 / (std::ssize(calibration.neighbours_) + 1)});
  DDP_RETURN_IF_ERROR(calibration.Reserve((FloatPtr() + 2 * floats).address()));
  DDP_ASSIGN_OR_RETURN(const double seconds,
                       calibration.Time(AddVectors{{}, {}, FloatPtr() + floats, floats}));
  calibration.seconds_to_add_ = seconds / static_cast<double>(floats);
  return calibration;
}

Calibration::Kind Calibration::KindOf(const Command::Work& work) {
  if (const auto* run = std::get_if<RunProgram>(&work))
    return {work.index(), run->program,
            (run->bucket.first + std::ssize(run->siblings)) * 6 + (run->packed ? 3 : 0) +
                static_cast<int>(run->direction)};
  if (const auto* pack = std::get_if<PackWeights>(&work))
    return {work.index(), pack->program, pack->part};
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

absl::Status Calibration::Learn(const CommandList& list) {
  bool reserved = false;
  for (const Command& command : list.commands) {
    if (std::holds_alternative<Exchange>(command.work) || seconds_.contains(KindOf(command.work)))
      continue;
    if (!std::exchange(reserved, true)) DDP_RETURN_IF_ERROR(Reserve(list.end));
    DDP_ASSIGN_OR_RETURN(seconds_[KindOf(command.work)], Time(command.work));
  }
  return absl::OkStatus();
}

// Pages that were never written are all one page, which reads faster than memory does.
absl::Status Calibration::Reserve(Address end) {
  const std::vector<std::byte> zeros(1 << 18);
  const auto fill = [&](Device& device) {
    DDP_RETURN_IF_ERROR(device.Reserve(end));
    for (Address at; at < end; at = at + std::ssize(zeros))
      DDP_RETURN_IF_ERROR(
          device.Write(at, std::span(zeros).first(std::min(std::ssize(zeros), end - at))));
    return absl::OkStatus();
  };
  for (const auto& neighbour : neighbours_) DDP_RETURN_IF_ERROR(fill(*neighbour));
  return fill(*device_);
}

// The mean, without a first run that warms up.
absl::StatusOr<double> Calibration::Time(Command::Work work) {
  constexpr int kFewestRuns = 3;
  auto* run = std::get_if<RunProgram>(&work);
  const double enough = run != nullptr ? 0.6 : 0.03;
  if (run != nullptr) run->first_sample = 0;
  const CommandList list = {feed_.get(), {{.work = std::move(work)}}};
  const StepValues no_change = {{}, 0, 1, 1};
  std::vector<std::jthread> company;
  for (const auto& neighbour : neighbours_) {
    DDP_ASSIGN_OR_RETURN(auto theirs, neighbour->Record(list));
    company.emplace_back([&, theirs = std::move(theirs)](const std::stop_token& done) {
      while (!done.stop_requested() && theirs->Launch(rows_, no_change).ok()) {
      }
    });
  }
  DDP_ASSIGN_OR_RETURN(const auto executable, device_->Record(list));
  Stopwatch watch;
  for (int runs = 0;; ++runs) {
    DDP_RETURN_IF_ERROR(executable->Launch(rows_, no_change));
    DDP_RETURN_IF_ERROR(device_->Collect().status());
    if (runs == 0) watch = {};
    if (runs >= kFewestRuns && watch.Seconds() >= enough) return watch.Seconds() / runs;
  }
}

}  // namespace ddp::engine
