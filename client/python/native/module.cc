// ddpctl._core, as _core.pyi describes it. Tensors come as DLPack capsules, and messages as JSON.

#include <dlpack/dlpack.h>
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <google/protobuf/util/json_util.h>

#include "client/python/native/script_link.h"
#include "common/base/digest.h"
#include "common/base/sampler.h"
#include "common/base/text.h"
#include "common/job/json.h"
#include "common/job/schedule.h"
#include "worker/runtime/checkpoint/checkpoint_file.h"
#include "worker/runtime/comm/reduction_tree.h"

namespace ddp {
namespace {

namespace py = pybind11;

using Run = std::pair<int64_t, int64_t>;
using Capsules = std::vector<py::capsule>;
using Unlocked = py::call_guard<py::gil_scoped_release>;

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct PeerLostError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void Raise(const absl::Status& status) {
  if (IsPeerLost(status)) throw PeerLostError(Printable(status.message()));
  if (!status.ok()) throw Error(Printable(status.message()));
}

template <typename T>
T Raise(absl::StatusOr<T> result) {
  Raise(result.status());
  return *std::move(result);
}

template <typename Message>
Message FromJson(const std::string& json) {
  Message message;
  const auto status = google::protobuf::util::JsonStringToMessage(json, &message);
  if (!status.ok()) throw Error(status.ToString());
  return message;
}

absl::string_view View(const py::bytes& bytes) {
  return {PyBytes_AS_STRING(bytes.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

// The memory of a tensor without gaps, in whatever order its axes lie.
template <typename T>
std::span<T> MemoryOf(const py::capsule& capsule) {
  const auto* managed =
      static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (managed == nullptr) throw py::error_already_set();
  const DLTensor& tensor = managed->dl_tensor;
  int64_t count = 1;
  int64_t last = 0;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    count *= tensor.shape[axis];
    if (tensor.strides != nullptr) last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  const size_t size = tensor.dtype.bits / 8;
  const bool dense = count == 0 || tensor.strides == nullptr || last + 1 == count;
  const bool on_host =
      tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDAHost;
  if (!on_host || !dense || (sizeof(T) > 1 && (size != sizeof(T) || tensor.dtype.code != kDLFloat)))
    throw Error("a tensor is not dense, in host memory and of the expected type");
  return {reinterpret_cast<T*>(static_cast<char*>(tensor.data) + tensor.byte_offset),
          count * size / sizeof(T)};
}

template <typename T>
void Sum(ScriptLink& link, std::vector<int> ranks, const std::vector<Run>& runs,
         const std::vector<Capsules>& capsules, const std::vector<double>& factors) {
  std::vector<Range> shares(runs.size());
  std::transform(runs.begin(), runs.end(), shares.begin(), [](Run run) {
    return Range{run.first, run.second};
  });
  std::vector<Arrays<T>> roots(capsules.size());
  for (size_t i = 0; i < roots.size(); ++i) {
    for (const py::capsule& capsule : capsules[i]) roots[i].push_back(MemoryOf<T>(capsule));
  }
  const py::gil_scoped_release unlocked;
  Raise(AllReduce(link.PartyOf(std::move(ranks)), shares, roots, factors, link.chunk()));
}

void BindMath(py::module_& module) {
  module.def("mix_words", &MixWords);
  module.def("are_siblings", [](Run left, Run right, int64_t leaves) {
    return AreSiblings({left.first, left.second}, {right.first, right.second}, leaves);
  });
  module.def("even_share", [](int64_t count, int64_t parts, int64_t index) {
    const Range share = EvenShare({0, count}, parts, index);
    return Run(share.first, share.end);
  });
  py::class_<Schedule>(module, "Schedule")
      .def(py::init(
          [](int64_t samples, int64_t global_batch, uint64_t seed, bool shuffle, bool drop_last) {
            v1::JobSpec spec;
            spec.set_global_batch(global_batch);
            spec.set_seed(seed);
            spec.set_shuffle(shuffle);
            spec.set_drop_last(drop_last);
            return Raise(Schedule::Create(spec, samples));
          }))
      .def_property_readonly("steps_per_epoch", &Schedule::steps_per_epoch)
      .def("samples", [](const Schedule& schedule, int64_t epoch, int64_t index) {
        const Range positions = schedule.Plan(index).positions;
        std::vector<int64_t> samples(positions.size());
        schedule.SamplesAt(epoch, positions.first, samples);
        return samples;
      });
  py::class_<Digest>(module, "Digest")
      .def(py::init<>())
      .def("add_text", [](Digest& digest, const std::string& text) { digest.Add(text); })
      .def("add_tensor",
           [](Digest& digest, const py::capsule& tensor) {
             digest.Add(MemoryOf<const std::byte>(tensor));
           })
      .def("hex", &Digest::Hex);
}

void BindLink(py::module_& module) {
  py::class_<ScriptLink, std::unique_ptr<ScriptLink, py::nodelete>>(module, "Link")
      .def(py::init([](const std::string& name) { return Raise(ScriptLink::Connect(name)); }))
      .def("job", [](const ScriptLink& link) { return ToJson(link.job(), JsonStyle::kOneLine); })
      .def(
          "report",
          [](ScriptLink& link, const std::string& event) {
            link.Report(FromJson<v1::TrainerEvent>(event));
          },
          Unlocked())
      .def(
          "next_order",
          [](ScriptLink& link) { return ToJson(link.NextOrder(), JsonStyle::kOneLine); },
          Unlocked())
      .def("over", &ScriptLink::over)
      .def(
          "join", [](ScriptLink& link) { return Raise(link.Join()); }, Unlocked())
      .def(
          "all_gather",
          [](ScriptLink& link, std::vector<int> ranks, const std::string& own) {
            return Raise(AllGatherBytes(link.PartyOf(std::move(ranks)), own));
          },
          Unlocked())
      .def("broadcast",
           [](ScriptLink& link, std::vector<int> ranks, std::string bytes) {
             {
               const py::gil_scoped_release unlocked;
               Raise(BroadcastBytes(link.PartyOf(std::move(ranks)), bytes));
             }
             return py::bytes(bytes);
           })
      .def("sum_floats", &Sum<float>)
      .def("sum_doubles", &Sum<double>);
}

void WriteCheckpoint(const OutputFolder& folder, const std::string& header, const Math& math,
                     const py::bytes& values) {
  const absl::string_view view = View(values);
  const py::gil_scoped_release unlocked;
  Raise(WriteCheckpointFile(folder, FromJson<v1::CheckpointHeader>(header), math, {view}));
}

py::object ReadCheckpoint(const std::string& output, const Math& math,
                          const std::function<void(const std::string&)>& warn) {
  py::object found = py::none();
  const auto take = [&](const v1::CheckpointHeader& header, absl::string_view values) {
    found = py::make_tuple(header.script_state(), py::bytes(values.data(), values.size()));
    return absl::OkStatus();
  };
  Raise(ReadNewestCheckpoint(output, math, take, warn));
  return found;
}

void BindOutput(py::module_& module) {
  module.def("read_checkpoint", &ReadCheckpoint);
  module.def("list_checkpoints", &ListCheckpoints);
  py::class_<OutputFolder, std::shared_ptr<OutputFolder>>(module, "OutputFolder")
      .def(py::init([](const std::string& path, const std::string& run_id, int64_t generation,
                       bool take_over) {
        return Raise(OutputFolder::Claim(path, run_id, generation, take_over));
      }))
      .def_static("belongs_to", &OutputFolder::BelongsTo)
      .def("write", [](const OutputFolder& folder, const std::string& file,
                       const py::bytes& content) { Raise(folder.Write(file, View(content))); })
      .def(
          "write_result",
          [](const OutputFolder& folder, const std::string& result) {
            Raise(folder.Write(
                kResultFile, ToJson(FromJson<v1::JobResult>(result), JsonStyle::kIndented) + "\n"));
          })
      .def("append_metrics",
           [](OutputFolder& folder, const py::bytes& lines) {
             Raise(folder.AppendMetrics(View(lines)));
           })
      .def("write_checkpoint", &WriteCheckpoint)
      .def(
          "remove_checkpoint",
          [](const OutputFolder& folder, int64_t steps) { folder.Remove(CheckpointName(steps)); },
          Unlocked());
}

}  // namespace
}  // namespace ddp

PYBIND11_MODULE(_core, module) {
  pybind11::register_exception<ddp::Error>(module, "Error", PyExc_RuntimeError).attr("__module__") =
      "ddpctl";
  pybind11::register_exception<ddp::PeerLostError>(module, "PeerLostError");
  ddp::BindMath(module);
  ddp::BindLink(module);
  ddp::BindOutput(module);
}
