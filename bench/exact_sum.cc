// ddp-exact-sum shm|tcp BYTES...: prints the seconds of an exact sum of each size on two ranks.
// It is the engine's own step, for a model that computes nothing.

#include <iostream>

#include "bench/sum_timing.h"
#include "common/os/cores.h"
#include "tests/support/post_office.h"
#include "worker/engine/backend/cpu/cpu_device.h"
#include "worker/engine/parallel/step_builder.h"
#include "worker/runtime/comm/collectives.h"
#include "worker/runtime/comm/host_process_group.h"

namespace ddp::engine {
namespace {

absl::Status Run(const runtime::Membership& membership, const std::vector<std::string>& sizes) {
  DDP_RETURN_IF_ERROR(PinToCores({AllowedCores().at(membership.rank)}));
  DDP_ASSIGN_OR_RETURN(const auto device, OpenCpuDevice(1));
  DDP_ASSIGN_OR_RETURN(const auto group, runtime::JoinHostProcessGroup(membership));
  DDP_ASSIGN_OR_RETURN(const auto communicator, device->Connect(*group));
  const Table table;
  DDP_ASSIGN_OR_RETURN(const auto feed, device->OpenFeed(table, 1));
  DDP_ASSIGN_OR_RETURN(const auto program, device->Compile({.samples = 1}));
  for (const std::string& size : sizes) {
    const int64_t bytes = std::stoll(size);
    CommandList list = BuildStep({.split = {2, 1},
                                  .rank = membership.rank,
                                  .shares = {{0, 1}, {1, 2}},
                                  .feed = feed.get(),
                                  .programs = {{1, program.get()}},
                                  .buckets = {{0, bytes / int64_t{sizeof(float)}}},
                                  .sum_window = device->traits().sum_window});
    list.communicator = communicator.get();
    DDP_RETURN_IF_ERROR(device->Reserve(list.end));
    DDP_RETURN_IF_ERROR(device->WriteBytes({}, std::vector<std::byte>(list.end.bytes)));
    DDP_ASSIGN_OR_RETURN(const auto executable, device->Record(list));
    const int64_t row = 0;
    absl::Status status;
    const double seconds = SecondsForSum(bytes, [&] {
      status.Update(executable->Launch({&row, 1}, {}));
    });
    DDP_RETURN_IF_ERROR(status);
    if (membership.rank == 0) std::cout << seconds << '\n';
  }
  return runtime::Barrier(*group);
}

}  // namespace
}  // namespace ddp::engine

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  ddp::PostOffice::RunRanks(
      argv[1] == std::string("tcp") ? std::vector{1, 1} : std::vector{2},
      [&](const ddp::runtime::Membership& membership) {
        if (const absl::Status status = ddp::engine::Run(membership, {argv + 2, argv + argc});
            !status.ok()) {
          std::cerr << status << '\n';
          std::_Exit(1);
        }
      });
}
