#include "worker/engine/tools/probe.h"

#include "common/base/digest.h"
#include "common/base/text.h"
#include "worker/engine/backend/cpu/cpu_device.h"
#include "worker/engine/backend/numerics.h"
#include "worker/engine/tools/test_training.h"

namespace ddp::engine {
namespace {

absl::StatusOr<std::string> ProbeNumerics() {
  DDP_ASSIGN_OR_RETURN(const auto cpu, OpenCpuDevice(1));
  Digest digest;
  for (TestCase test : TestCases()) {
    if (test.is_large) continue;
    test.steps = 1;
    DDP_ASSIGN_OR_RETURN(const Trained trained, TrainTestCase(*cpu, test, Precision::kFp32, 1));
    digest.Add(std::as_bytes(std::span(trained.weights)));
  }
  return digest.Hex().substr(0, sizeof kProbeDigest - 1);
}

}  // namespace

absl::StatusOr<v1::Device> ProbeDevice(Device& device) {
  const DeviceTraits& traits = device.traits();
  v1::Device found;
  found.set_kind(traits.kind);
  found.set_description(Printable(traits.description));
  found.set_fingerprint(Printable(traits.fingerprint));
  found.set_streams(traits.streams);
  found.set_memory_bytes(device.FreeBytes().value_or(0));
  if (traits.kind != "cpu") return found;
  DDP_ASSIGN_OR_RETURN(const std::string digest, ProbeNumerics());
  found.set_failed_probe(digest != kProbeDigest);
  if (found.failed_probe()) absl::StrAppend(found.mutable_fingerprint(), ", failed probe ", digest);
  return found;
}

}  // namespace ddp::engine
