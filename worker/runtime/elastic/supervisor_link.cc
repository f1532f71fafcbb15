#include "worker/runtime/elastic/supervisor_link.h"

#include <cstdio>

#include "worker/runtime/comm/host_process_group.h"

namespace ddp::runtime {

void SupervisorLink::ReportExit(v1::TrainerExit::Cause cause, const std::string& error,
                                const std::optional<v1::JobResult>& result, bool joining) {
  v1::TrainerEvent event;
  v1::TrainerExit& exit = *event.mutable_exit();
  exit.set_cause(cause);
  exit.set_error(error);
  exit.set_joining(joining);
  if (result) *exit.mutable_result() = *result;
  Report(event);
}

SupervisorLink::Order SoloLink::NextOrder() {
  Order order;
  if (std::exchange(assigned_, true)) {
    order.command.mutable_stop();
  } else {
    order.command.mutable_assignment()->set_generation(1);
    order.command.mutable_assignment()->set_world_size(1);
  }
  return order;
}

absl::StatusOr<std::unique_ptr<ProcessGroup>> SoloLink::Connect(const Order& /*order*/) {
  return JoinHostProcessGroup({});
}

void SoloLink::Report(const v1::TrainerEvent& event) {
  if (event.standard_error()) std::fputs((event.log() + "\n").c_str(), stderr);
}

}  // namespace ddp::runtime
