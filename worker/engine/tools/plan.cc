#include "worker/engine/tools/plan.h"

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "common/os/pages.h"
#include "worker/engine/backend/open_device.h"
#include "worker/engine/parallel/strategy_choice.h"
#include "worker/engine/tools/calibration.h"
#include "worker/engine/tools/step_model.h"

namespace ddp::engine {
namespace {

constexpr double kLatencyInAHost = 5e-6;
constexpr double kLatencyOfALink = 1e-4;

// What a trainer has on its host before it takes any device memory.
struct HostBytes {
  int64_t resident = ResidentBytes();
  int64_t peak = PeakResidentBytes();
};

class Planner {
 public:
  Planner(Device& device, const Workload& workload, const v1::Hardware& hardware, HostBytes host)
      : device_(device), workload_(workload), hardware_(hardware), host_(host) {}

  absl::Status Fill(v1::Forecast::Setup& setup) {
    const int together =
        std::clamp(hardware_.cores() / hardware_.threads(), 1, hardware_.workers());
    std::vector<std::unique_ptr<Device>> neighbours(together - 1);
    for (auto& neighbour : neighbours) {
      DDP_ASSIGN_OR_RETURN(neighbour, OpenDevice(absl::StrCat("cpu:", hardware_.threads())));
    }
    DDP_ASSIGN_OR_RETURN(Calibration calibration,
                         Calibration::Open(device_, workload_, std::move(neighbours)));
    DDP_ASSIGN_OR_RETURN(here_, device_.FreeBytes());
    free_ = hardware_.memory_bytes() > 0 ? hardware_.memory_bytes() : here_;
    here_ /= together;
    free_ = std::min(free_, ParseBytes(workload_.spec.memory_limit()).value_or(free_));
    const StrategyChooser chooser(device_, workload_, hardware_.workers(), free_);
    DDP_ASSIGN_OR_RETURN(const StrategyChooser::Choice best, chooser.ChooseFreely());
    if (best.bytes > free_) setup.set_problem(Printable(chooser.OutOfMemory(best.bytes).message()));

    // By stages, so that all but the pipelines share their programs.
    std::map<std::pair<int, Strategy::Kind>, Strategy> strategies = {
        {{best.strategy.stages, best.strategy.kind}, best.strategy}};
    for (const auto kind :
         {Strategy::kDdp, Strategy::kSharded, Strategy::kDataParallel, Strategy::kModelParallel}) {
      DDP_ASSIGN_OR_RETURN(const StrategyChooser::Choice choice, chooser.Fit(kind));
      strategies.emplace(std::pair(choice.strategy.stages, choice.strategy.kind), choice.strategy);
    }
    std::optional<StepPlanner> planner;
    for (const auto& [key, strategy] : strategies) {
      DDP_ASSIGN_OR_RETURN(
          ShardingPlan sharding,
          ShardingPlan::Make(workload_, strategy, hardware_.workers(), workload_.micro_batch));
      if (planner && !sharding.is_staged()) {
        planner->Resize(std::move(sharding));
      } else {
        calibration.ForgetPrograms();
        planner.emplace(device_, workload_, std::move(sharding));
      }
      v1::Estimate& prediction = *setup.add_predictions();
      DDP_RETURN_IF_ERROR(Predict(*planner, calibration, prediction));
      prediction.set_chosen(prediction.fits() &&
                            key == std::pair(best.strategy.stages, best.strategy.kind));
    }
    return absl::OkStatus();
  }

 private:
  bool on_cpu() const { return device_.traits().kind == "cpu"; }

  absl::Status Predict(StepPlanner& planner, Calibration& calibration,
                       v1::Estimate& prediction) const {
    const ShardingPlan& sharding = planner.sharding();
    const int64_t batch = workload_.BatchSizes(Phase::kTrain)[0];
    const std::vector<double> even(sharding.ranks(), 1);
    std::vector<CommandList> lists;
    for (int rank = 0; rank < sharding.ranks(); ++rank) {
      DDP_ASSIGN_OR_RETURN(StepPlanner::Passes passes,
                           planner.PlanWithin(free_, rank, even, device_.traits().streams));
      const int64_t bytes = StepPlanner::BytesFor(passes);
      prediction.set_planned_bytes(std::max(prediction.planned_bytes(), bytes));
      if (on_cpu())
        prediction.set_peak_resident_bytes(
            std::max(prediction.peak_resident_bytes(), PeakOnHost(sharding, rank, bytes)));
      // A GPU's branches share its units, so they are counted one after another.
      if (!on_cpu()) {
        DDP_ASSIGN_OR_RETURN(passes, planner.Plan(rank, even, 1));
      }
      lists.push_back(std::move(passes.at({Phase::kTrain, batch}).list));
    }
    prediction.set_strategy(sharding.strategy().Name());
    prediction.set_stages(sharding.strategy().stages);
    prediction.set_fits(prediction.planned_bytes() <= free_);
    if (!prediction.fits() || prediction.planned_bytes() > here_) return absl::OkStatus();

    for (const CommandList& list : lists) DDP_RETURN_IF_ERROR(calibration.Learn(list));
    const double link = hardware_.link_bytes_per_second();
    const StepTime time = PlayStep(
        lists, {[&](const Command::Work& work) {
                  return calibration.SecondsFor(work) / hardware_.speed();
                },
                link > 0 ? kLatencyOfALink : kLatencyInAHost,
                link > 0 ? 1 / link
                         : calibration.seconds_to_add_a_float() / sizeof(float) / hardware_.speed(),
                link > 0});
    const double loading =
        calibration.seconds_to_load_a_sample() * static_cast<double>(batch) / sharding.replicas();
    double step = on_cpu() ? time.step + loading / device_.traits().streams : time.step;
    if (hardware_.cores() > 0)
      step = std::max(step, (time.all_work + loading * sharding.ranks()) / hardware_.cores());
    prediction.set_step_seconds(step);
    prediction.set_samples_per_second(static_cast<double>(batch) / step);
    prediction.set_compute_share(time.longest_work / step);
    return absl::OkStatus();
  }

  // Checks and checkpoints copy the state. The model's files are made from the last copy, once the
  // steps' scratch has been given back.
  int64_t PeakOnHost(const ShardingPlan& sharding, int rank, int64_t planned) const {
    const int64_t state = workload_.state_size() * FloatPtr::kSize;
    const int64_t copies = sharding.is_whole() && sharding.ranks() > 1 ? 2 * state
                           : rank == 0                                 ? state
                                                                       : 0;
    const int64_t for_files =
        rank == 0 ? state + 2 * std::ssize(workload_.model.weights()) * FloatPtr::kSize : 0;
    return std::max(
        host_.peak,
        host_.resident + std::max(planned + copies, sharding.ShardOf(rank).end.bytes + for_files));
  }

  Device& device_;
  const Workload& workload_;
  const v1::Hardware& hardware_;
  const HostBytes host_;
  int64_t here_ = 0;  // The most that can be timed on this host.
  int64_t free_ = 0;
};

}  // namespace

absl::Status FillForecast(const std::string& device_name, v1::Forecast& forecast) {
  v1::JobSpec spec = forecast.spec();
  spec.set_reduction("exact");
  const bool on_cpu = device_name.starts_with("cpu");
  DeviceTraits traits;
  {
    DDP_ASSIGN_OR_RETURN(const auto device, OpenDevice(on_cpu ? "cpu:1" : device_name));
    traits = device->traits();
  }
  DDP_ASSIGN_OR_RETURN(const Workload workload, Workload::Load(spec, traits));
  const HostBytes host;
  *forecast.mutable_plan() = workload.Plan();
  std::set<std::string> devices;
  for (v1::Forecast::Setup& setup : *forecast.mutable_setups()) {
    DDP_ASSIGN_OR_RETURN(
        const auto device,
        OpenDevice(on_cpu ? absl::StrCat("cpu:", setup.hardware().threads()) : device_name));
    devices.insert(device->traits().description);
    DDP_RETURN_IF_ERROR(Planner(*device, workload, setup.hardware(), host).Fill(setup));
  }
  forecast.add_assumptions(absl::StrCat("Memory is planned and commands are timed for this host's ",
                                        absl::StrJoin(devices, " and "),
                                        ". Other devices have other kernels."));
  forecast.add_assumptions(
      "Workers are equal, use the exact sum, and slow each other down only with --local. "
      "Evaluation and "
      "checkpoints take no time.");
  forecast.add_assumptions(on_cpu ? "Within a host, sending a float costs as much as adding one."
                                  : "Input keeps up, and transfers do not overlap with computing.");
  return absl::OkStatus();
}

}  // namespace ddp::engine
