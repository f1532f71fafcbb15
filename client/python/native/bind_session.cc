#include "client/python/native/bind_session.h"

#include <unistd.h>

#include <absl/strings/numbers.h>
#include <google/protobuf/util/json_util.h>

#include "client/python/native/script_session.h"
#include "common/job/json.h"
#include "common/os/signals.h"
#include "common/os/unix_socket.h"
#include "worker/runtime/comm/all_reduce.h"
#include "worker/runtime/elastic/daemon_link.h"

namespace ddp::python {
namespace {

using Values = std::vector<std::pair<std::string, double>>;
using Texts = std::vector<std::pair<std::string, std::string>>;
using Results = std::vector<std::pair<double, py::dict>>;  // WeightedMetrics.
using Unlocked = py::call_guard<py::gil_scoped_release>;

// Its threads run until the process ends, so it is never destroyed.
struct Link {
  explicit Link(const std::string& name) : daemon(ConnectToName(name)) {
    const absl::StatusOr<v1::Prepare> given = daemon.AwaitJob();
    if (!given.ok()) {
      throw Error(
          "the worker did not accept this ddpctl.Job. Only one process of a command may create "
          "jobs. Run each process with a command of its own.");
    }
    job = *given;
    std::thread([this] { daemon.Listen(); }).detach();
    pid_t launcher = 0;
    const char* given_pid = std::getenv("DDP_LAUNCHER");
    daemon.StartHeartbeat(
        given_pid != nullptr && absl::SimpleAtoi(given_pid, &launcher) ? launcher : getppid());
  }

  runtime::DaemonLink daemon;
  v1::Prepare job;
};

struct Session : ScriptSession {
  using ScriptSession::ScriptSession;
  const pid_t process = getpid();
};

// A forked child does not have the threads that the destructor would wait for.
struct DeleteInOwnProcess {
  void operator()(const Session* session) const {
    if (session->process == getpid()) delete session;
  }
};

template <typename Message>
Message FromJson(const std::string& json) {
  Message message;
  const auto status = google::protobuf::util::JsonStringToMessage(json, &message);
  if (!status.ok()) throw Error(status.ToString());
  return message;
}

runtime::NamedTexts ToNamedTexts(const Texts& texts) {
  runtime::NamedTexts named;
  for (const auto& [name, text] : texts) runtime::AddText(named, name, text);
  return named;
}

// Runs `work` while other Python threads go on. If the rank is to leave, the process ends here,
// without the rest of the script.
void RunUnlocked(Session& session, const std::function<absl::Status()>& work) {
  absl::Status status;
  {
    const py::gil_scoped_release unlocked;
    status = work();
  }
  if (!absl::IsCancelled(status) && !absl::IsAborted(status)) return Raise(status);
  session.ReportLeaving(status);
  py::module_::import("sys").attr("stdout").attr("flush")();
  _exit(0);
}

// Keeps a Python object alive for a thread that must never wait for the interpreter.
std::shared_ptr<const void> Hold(py::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            const auto release = [](void* given) {
              return Py_DecRef(static_cast<PyObject*>(given)), 0;
            };
            PyGILState_Check() != 0 ? release(held) : Py_AddPendingCall(release, held);
          }};
}

ScriptSession::Snapshot ToSnapshot(const py::function& snapshot) {
  return [&snapshot] {
    const py::gil_scoped_acquire locked;
    const auto [steps, outline, values] =
        snapshot().cast<std::tuple<int64_t, std::string, py::bytes>>();
    runtime::SavedState state = {.values = {View(values)}, .owner = Hold(values)};
    state.header.set_steps(steps);
    state.header.set_script_state(outline);
    return state;
  };
}

std::pair<std::string, py::bytes> ToPython(const runtime::SavedState& state) {
  return {state.header.script_state(), py::bytes(state.values[0].data(), state.values[0].size())};
}

v1::RankReport ReportOf(const Results& results) {
  v1::RankReport report;
  for (const auto& [count, values] : results) {
    v1::WeightedMetrics& metrics = *report.add_results();
    metrics.set_count(count);
    for (const auto& [name, value] : values) {
      metrics.add_names(std::string(py::str(name)));
      metrics.add_values(value.cast<double>());
    }
  }
  return report;
}

Results ResultsIn(const std::vector<v1::RankReport>& reports) {
  Results results;
  for (const v1::RankReport& report : reports) {
    for (const v1::WeightedMetrics& metrics : report.results()) {
      const py::dict& values = results.emplace_back(metrics.count(), py::dict()).second;
      for (int i = 0; i < metrics.names_size(); ++i)
        values[py::str(metrics.names(i))] = metrics.values(i);
    }
  }
  return results;
}

py::list OutputsIn(const std::vector<v1::RankReport>& reports) {
  py::list outputs;
  for (const v1::RankReport& report : reports) outputs.append(py::bytes(report.outputs()));
  return outputs;
}

template <typename T>
void AllReduce(Session& session, const std::vector<Run>& runs,
               const std::vector<std::vector<py::capsule>>& capsules,
               const std::vector<double>& factors) {
  const std::vector<Range> shares = ToRanges(runs);
  std::vector<runtime::Arrays<T>> sums(capsules.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    for (const py::capsule& capsule : capsules[i]) sums[i].push_back(MemoryOf<T>(capsule));
  }
  RunUnlocked(session, [&] {
    return runtime::AllReduce(session.session().group(), session.session().members(), shares, sums,
                              factors);
  });
}

using Transfers =
    std::vector<std::pair<size_t, py::capsule>>;  // Peers are counted among the members.

void Exchange(Session& session, const Transfers& sends, const Transfers& receives) {
  const auto locate = [&](const Transfers& transfers) {
    std::vector<runtime::PeerBuffer> buffers;
    for (const auto& [peer, tensor] : transfers)
      buffers.push_back({session.session().members().at(peer), MemoryOf<std::byte>(tensor)});
    return buffers;
  };
  RunUnlocked(session, [&, out = locate(sends), in = locate(receives)] {
    return session.session().group().Exchange(out, in);
  });
}

using SessionClass = py::class_<Session, std::unique_ptr<Session, DeleteInOwnProcess>>;

void BindMembership(SessionClass& bound) {
  bound
      .def_property_readonly("is_behind", [](Session& self) { return self.lockstep().is_behind(); })
      .def_property_readonly("leaving", [](Session& self) { return self.lockstep().is_leaving(); })
      .def_property_readonly(
          "leads",
          [](Session& self) { return self.lockstep().has_entered() && self.session().leads(); })
      .def_property_readonly("membership",
                             [](Session& self) {
                               return std::pair(self.session().generation(),
                                                self.lockstep().Ranks().size());
                             })
      .def_property_readonly("address", [](Session& self) { return self.session().address(); })
      .def_property_readonly("is_on_one_host",
                             [](Session& self) { return self.session().group().is_on_one_host(); })
      .def_property_readonly(
          "hosts",
          [](Session& self) { return self.session().group().HostsOf(self.session().members()); })
      .def("generation", [](Session& self) { return self.session().over(); })
      .def_property_readonly("is_alone", [](Session& self) { return self.lockstep().is_alone(); })
      .def_property_readonly("is_finished", &Session::is_finished)
      .def_property_readonly("will_admit",
                             [](Session& self) { return self.lockstep().will_admit(); })
      .def_property_readonly("notice",
                             [](Session& self) {
                               const std::optional<v1::Stop> notice = self.Notice();
                               return !notice ? "" : notice->save() ? "save" : "hand over";
                             })
      .def_property_readonly("someone_has_notice", &Session::someone_has_notice)
      .def(
          "refuses_to_leave", [](Session& self) { return self.lockstep().RefusesToLeave(); },
          Unlocked())
      .def("settle_notice",
           [](Session& self) {
             bool goes = false;
             RunUnlocked(self, [&] {
               DDP_ASSIGN_OR_RETURN(goes, self.session().SettleNotice());
               return absl::OkStatus();
             });
             return goes;
           })
      .def("start_again",
           [](Session& self, const std::string& why) {
             RunUnlocked(self, [&] { return absl::AbortedError(why); });
           })
      .def("set_alone", [](Session& self, bool alone) { self.lockstep().set_alone(alone); })
      .def("enter",
           [](Session& self, const py::function& snapshot) {
             runtime::SavedState state;
             RunUnlocked(self, [&] {
               DDP_ASSIGN_OR_RETURN(state, self.Enter(ToSnapshot(snapshot)));
               return absl::OkStatus();
             });
             return ToPython(state);
           })
      .def("admit",
           [](Session& self, const py::function& snapshot) {
             RunUnlocked(self, [&] { return self.Admit(ToSnapshot(snapshot)); });
           })
      .def("leave",
           [](Session& self) { RunUnlocked(self, [] { return absl::CancelledError(); }); });
}

py::object Commit(Session& session, const py::function& attempt) {
  py::object result;
  const auto call = [&] {
    const py::gil_scoped_acquire locked;
    try {
      result = py::none();  // It may be as large as the model.
      result = attempt();
      return absl::OkStatus();
    } catch (const py::error_already_set& error) {
      if (!error.matches(py::module_::import("ddpctl._core").attr("PeerLostError"))) throw;
      return absl::UnavailableError(std::string(py::str(error.value())));
    }
  };
  RunUnlocked(session, [&] { return session.Commit(call); });
  return result;
}

py::tuple Gather(Session& session, const std::string& activity, const Results& results,
                 const py::bytes& outputs) {
  v1::RankReport own = ReportOf(results);
  own.set_outputs(std::string(outputs));
  std::vector<v1::RankReport> reports;
  RunUnlocked(session, [&] {
    DDP_ASSIGN_OR_RETURN(reports, session.lockstep().AllGather(activity, std::move(own)));
    return absl::OkStatus();
  });
  return py::make_tuple(ResultsIn(reports), OutputsIn(reports));
}

py::tuple GatherBackward(Session& session, const Results& results, const py::bytes& used,
                         const py::bytes& news, std::array<double, 3> seconds, int64_t samples,
                         bool warming_up) {
  v1::RankReport own = ReportOf(results);
  own.set_used(std::string(used));
  own.set_outputs(std::string(news));
  own.mutable_times()->set_compute_seconds(seconds[0]);
  own.mutable_times()->set_load_seconds(seconds[1]);
  own.mutable_times()->set_wait_seconds(seconds[2]);
  own.set_samples(samples);
  own.set_warming_up(warming_up);
  std::vector<v1::RankReport> reports;
  RunUnlocked(session, [&] {
    DDP_ASSIGN_OR_RETURN(reports, session.GatherBackward(own));
    return absl::OkStatus();
  });
  py::list all_used;
  for (const v1::RankReport& report : reports) all_used.append(py::bytes(report.used()));
  return py::make_tuple(ResultsIn(reports), all_used, OutputsIn(reports), reports[0].wants_check());
}

void BindCollectives(SessionClass& bound) {
  bound.def("commit", &Commit)
      .def("check_generation", [](Session& self) { Raise(self.lockstep().CheckGeneration()); })
      .def("shares",
           [](Session& self, int64_t micro_batches) {
             std::vector<Run> runs;
             for (const Range share : self.Shares(micro_batches))
               runs.emplace_back(share.first, share.end);
             const std::vector<int> ranks = self.lockstep().Ranks();
             return std::pair(runs,
                              std::ranges::find(ranks, self.session().rank()) - ranks.begin());
           })
      .def("gather", &Gather)
      .def("gather_backward", &GatherBackward)
      .def("exchange", &Exchange)
      .def("all_reduce_floats", &AllReduce<float>)
      .def("all_reduce_doubles", &AllReduce<double>)
      .def("check_replicas",
           [](Session& self, const std::string& activity, const py::function& digests) {
             RunUnlocked(self, [&] {
               return self.CheckReplicas(activity, [&] {
                 const py::gil_scoped_acquire locked;
                 return ToNamedTexts(digests().cast<Texts>());
               });
             });
           });
}

// These keys are in checkpoints.
py::dict HistoryState(const runtime::RunHistory& history) {
  using namespace py::literals;
  py::dict latest;
  if (const auto& [step, epoch, samples, values] = history.latest; step > 0) {
    latest = py::dict("step"_a = step, "epoch"_a = epoch, "samples"_a = samples);
    for (const auto& [name, value] : values) latest[py::str(name)] = value;
  }
  return py::dict("lines"_a = py::bytearray(history.lines), "latest"_a = latest,
                  "metrics"_a = history.metrics, "samples"_a = history.samples,
                  "seconds"_a = history.seconds, "epoch_loss"_a = history.epoch_loss.total,
                  "epoch_samples"_a = static_cast<int64_t>(history.epoch_loss.weight));
}

runtime::RunHistory HistoryFrom(const py::dict& state) {
  runtime::RunHistory history = {
      .lines = std::string(state["lines"].cast<py::bytearray>()),
      .metrics = state["metrics"].cast<std::map<std::string, double>>(),
      .samples = state["samples"].cast<int64_t>(),
      .seconds = state["seconds"].cast<double>(),
      .epoch_loss = {state["epoch_loss"].cast<double>(), state["epoch_samples"].cast<double>()}};
  const auto latest = state["latest"].cast<py::dict>();
  if (latest.empty()) return history;
  const auto count = [&](const char* key) {
    return static_cast<int64_t>(latest[key].cast<double>());
  };
  history.latest = {count("step"), count("epoch"), count("samples")};
  history.latest_is_open = true;
  history.step_weight = static_cast<double>(history.latest.samples);
  for (const auto& [name, value] : latest) {
    if (py::isinstance<py::float_>(value))
      history.Set(name.cast<std::string>(), value.cast<double>());
  }
  return history;
}

py::object ReadCheckpointBefore(Session& session, int64_t step) {
  py::object found = py::none();
  const auto take = [&](const runtime::SavedState& state) {
    found = py::cast(ToPython(state));
    return absl::OkStatus();
  };
  Raise(session.session().checkpoints().ReadNewest(take, step));
  return found;
}

std::string ProblemOf(Session& session, const std::function<absl::StatusOr<std::string>()>& call) {
  std::string problem;
  RunUnlocked(session, [&]() -> absl::Status {
    DDP_ASSIGN_OR_RETURN(problem, call());
    return absl::OkStatus();
  });
  return Printable(problem);
}

absl::Status WriteFiles(const runtime::OutputFolder& output, const py::function& files) {
  const py::gil_scoped_acquire locked;
  for (const auto& [name, pieces] : files().cast<std::map<std::string, std::vector<py::bytes>>>()) {
    std::vector<absl::string_view> views(pieces.size());
    std::ranges::transform(pieces, views.begin(), View);
    DDP_RETURN_IF_ERROR(output.Write(name, views));
  }
  return absl::OkStatus();
}

void BindRecording(SessionClass& bound) {
  bound
      .def_property(
          "mixed_history", [](Session& self) { return self.plan().mixed_history(); },
          [](Session& self, bool mixed) { self.plan().set_mixed_history(mixed); })
      .def("begin_loop",
           [](Session& self, int64_t steps) {
             RunUnlocked(self, [&] { return self.BeginLoop(steps); });
           })
      .def("begin_step", &Session::BeginStep)
      .def("add_loss", &Session::AddLoss)
      .def("log",
           [](Session& self, Values values) {
             self.session().recorder().Record(
                 [values = std::move(values)](runtime::RunHistory& history) {
                   for (const auto& [name, value] : values) history.Log(name, value);
                 });
           })
      .def("add_warning", &Session::AddWarning)
      .def("print_warning",
           [](Session& self, const std::string& text) { self.session().recorder().Warn(text); })
      .def_property_readonly("warnings",
                             [](Session& self) {
                               return std::vector<std::string>(self.plan().warnings().begin(),
                                                               self.plan().warnings().end());
                             })
      .def("history",
           [](Session& self) { return HistoryState(self.session().recorder().History()); })
      .def("load_history",
           [](Session& self, const py::dict& state) { self.LoadHistory(HistoryFrom(state)); })
      .def_property_readonly(
          "output", [](Session& self) { return py::bytes(self.session().settings().output); })
      .def("checkpoint_is_due_at",
           [](Session& self, int64_t step) { return self.session().checkpoints().IsDueAt(step); })
      .def("save_checkpoint",
           [](Session& self, const py::function& snapshot, std::optional<int64_t> best_step,
              bool is_manifest) {
             RunUnlocked(self, [&] {
               return self.SaveCheckpoint(ToSnapshot(snapshot), best_step, is_manifest);
             });
           })
      .def(
          "note_failed_checkpoint",
          [](Session& self, int64_t step, const std::string& problem) {
            self.session().checkpoints().NoteFailure(step, problem, self.session().leads());
          },
          Unlocked())
      .def(
          "await_checkpoints", [](Session& self) { self.session().checkpoints().AwaitIdle(); },
          Unlocked())
      .def("survey_output",
           [](Session& self) { return ProblemOf(self, [&] { return self.sites().Survey(); }); })
      .def("copy_shards",
           [](Session& self, int64_t step, const std::string& file) {
             return ProblemOf(self, [&] { return self.sites().CopyShards(step, file); });
           })
      .def("read_checkpoint_before", &ReadCheckpointBefore)
      .def("set_shard", [](Session& self, const std::string& mode) { self.plan().set_shard(mode); })
      .def("finish",
           [](Session& self, const std::string& digest, const py::function& files) {
             RunUnlocked(self, [&] {
               return self.Finish(digest, [&](const runtime::OutputFolder& output) {
                 return WriteFiles(output, files);
               });
             });
           })
      .def("fail_if_exit_status_is_bad", &Session::FailIfExitStatusIsBad)
      .def("fail", &Session::Fail, Unlocked());
}

}  // namespace

void BindSession(py::module_& module) {
  py::class_<Link, std::unique_ptr<Link, py::nodelete>>(module, "Link")
      .def(py::init<std::string>())
      .def("job", [](const Link& link) { return ToJson(link.job, JsonStyle::kOneLine); });
  py::class_<runtime::RunSettings>(module, "Settings")
      .def(py::init([](std::string run_id, const py::bytes& output, bool resume,
                       const std::string& checkpoint, runtime::Math math, std::string fingerprint,
                       std::string owner, int job_number) {
        return runtime::RunSettings{runtime::CommitRule::kBarrier,
                                    std::move(run_id),
                                    output,
                                    resume,
                                    FromJson<v1::CheckpointSpec>(checkpoint),
                                    std::move(math),
                                    std::move(fingerprint),
                                    {},
                                    {},
                                    std::move(owner),
                                    job_number};
      }));
  module.def("obey_only_parent", [] { DivertForeignSigterm(getppid()); });
  py::class_<std::stop_token>(module, "Generation")
      .def_property_readonly("is_over",
                             [](const std::stop_token& over) { return over.stop_requested(); });
  SessionClass bound(module, "Session");
  bound.def(py::init([](Link* link, const runtime::RunSettings& settings, const Texts& description,
                        const std::string& plan, double balance_seconds) {
    return new Session(link != nullptr ? &link->daemon : nullptr, settings,
                       ToNamedTexts(description), FromJson<v1::TrainingPlan>(plan),
                       balance_seconds);
  }));
  bound.def("begin_next_job",
            [](Session& self, const runtime::RunSettings& settings, const Texts& description,
               const std::string& plan, double balance_seconds) {
              self.BeginNextJob(settings, ToNamedTexts(description),
                                FromJson<v1::TrainingPlan>(plan), balance_seconds);
            });
  BindMembership(bound);
  BindCollectives(bound);
  BindRecording(bound);
}

}  // namespace ddp::python
