// ddpctl._core, as _core.pyi describes it.

#include "client/python/native/bind_host_group.h"
#include "client/python/native/bind_session.h"
#include "common/base/digest.h"
#include "common/base/sampler.h"
#include "common/job/schedule.h"
#include "ddp/v1/job_spec.pb.h"
#include "worker/runtime/comm/reduce_plan.h"
#include "worker/runtime/comm/reduction_tree.h"

namespace ddp::python {
namespace {

py::tuple PlanAllReduce(const std::vector<Run>& shares, int rank, int64_t count, int64_t alignment,
                        const std::vector<int>& hosts) {
  using runtime::ReducePlan;
  const ReducePlan plan = runtime::PlanAllReduce(runtime::ExactSubtrees(ToRanges(shares)), rank,
                                                 {0, count}, {0, alignment, hosts});
  const auto place = [](ReducePlan::Place at) { return py::make_tuple(at.buffer, at.offset); };
  const auto list = [&](const std::vector<ReducePlan::Transfer>& transfers) {
    py::list listed;
    for (const auto& [peer, at, values] : transfers)
      listed.append(py::make_tuple(peer, place(at), values));
    return listed;
  };
  py::list rounds;
  for (const ReducePlan::Round& round : plan.rounds) {
    py::list adds;
    for (const auto& [out, left, right, values] : round.adds)
      adds.append(py::make_tuple(place(out), place(left), place(right), values));
    rounds.append(py::make_tuple(list(round.sends), list(round.receives), adds));
  }
  return py::make_tuple(plan.inbox_size, rounds);
}

void BindMath(py::module_& module) {
  module.def("mix_words", &MixWords);
  module.def("folds", [](Run run, int64_t leaves) {
    runtime::TreeFold<int> fold(leaves);
    std::vector<int> counts;
    for (int64_t leaf = run.first; leaf < run.second; ++leaf) {
      int& count = counts.emplace_back();
      fold.Push({{leaf, leaf + 1}}, [&](int /*left*/, int /*right*/) { return ++count; });
    }
    return counts;
  });
  module.def("plan_all_reduce", &PlanAllReduce);
  module.def("parse_bytes", [](const std::string& size) { return ParseBytes(size); });
  module.def("format_bytes", [](int64_t count) { return FormatBytes(count); });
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

}  // namespace
}  // namespace ddp::python

PYBIND11_MODULE(_core, module) {
  namespace python = ddp::python;
  pybind11::register_exception<python::Error>(module, "Error", PyExc_RuntimeError)
      .attr("__module__") = "ddpctl";
  pybind11::register_exception<python::PeerLostError>(module, "PeerLostError");
  python::BindMath(module);
  python::BindSession(module);
  python::BindHostGroup(module);
}
