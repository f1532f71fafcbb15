// The cluster for Prometheus. Only unfinished jobs have series, so that their number is bounded.

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include "common/job/job_check.h"
#include "coordinator/http/routes.h"

namespace ddp::coordinator {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

class Families {
 public:
  // As Prometheus has it, a name that ends in _total is a counter's.
  template <typename Number>
  void Add(const std::string& name, const char* help, Labels labels, Number value) {
    prometheus::MetricFamily& family = by_name_[name];
    family.name = "ddp_" + name;
    family.help = help;
    family.type =
        name.ends_with("_total") ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge;
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = std::move(labels);
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
  }

  std::string Text() {
    std::vector<prometheus::MetricFamily> all;
    all.reserve(by_name_.size());
    for (auto& [name, family] : by_name_) all.push_back(std::move(family));
    return prometheus::TextSerializer().Serialize(all);
  }

 private:
  std::map<std::string, prometheus::MetricFamily> by_name_;
};

void AddGpu(const v1::Worker& worker, Families& out) {
  const v1::GpuHealth& gpu = worker.gpu_health();
  const Labels labels = {{"worker", worker.name()}, {"host", worker.host()}};
  if (gpu.has_memory_used_bytes()) {
    out.Add("gpu_memory_used_bytes", "GPU memory in use.", labels, gpu.memory_used_bytes());
    out.Add("gpu_memory_bytes", "GPU memory.", labels, gpu.memory_total_bytes());
  }
  if (gpu.has_utilization_percent())
    out.Add("gpu_busy_ratio", "Share of the time that the GPU computes.", labels,
            gpu.utilization_percent() / 100.0);
  if (gpu.has_temperature_celsius())
    out.Add("gpu_temperature_celsius", "GPU temperature.", labels, gpu.temperature_celsius());
  if (gpu.has_ecc_errors())
    out.Add("gpu_ecc_errors_total", "Uncorrected ECC errors.", labels, gpu.ecc_errors());
  out.Add("gpu_xid_errors", "Recent Xid errors.", labels, gpu.xid_errors_size());
}

void AddJob(const v1::Job& job, Families& out) {
  const Labels labels = {{"job_id", job.id()}, {"name", job.spec().name()}};
  const auto with = [&](const char* name, const std::string& value) {
    Labels more = labels;
    more.push_back({name, value});
    return more;
  };
  out.Add("job_state", "1 for the job's state.", with("state", v1::Job::State_Name(job.state())),
          1);
  out.Add("job_workers", "Workers in the job's generation.", labels, job.members_size());
  out.Add("job_generation", "Rises when the job's members change.", labels, job.generation());
  if (job.has_seconds_since_progress())
    out.Add("job_seconds_since_progress", "Since a step, or a command's output or collective.",
            labels, job.seconds_since_progress());
  out.Add("job_stalled", "1 while that exceeds the job's stall timeout.", labels,
          job.stall().empty() ? 0 : 1);
  if (!job.has_progress()) return;
  out.Add("job_step", "Steps finished.", labels, job.progress().step());
  out.Add("job_planned_steps", "Steps in all.", labels, job.plan().total_steps());
  out.Add("job_loss", "The latest training loss.", labels, job.progress().loss());
  out.Add("job_samples_per_second", "The mean speed so far.", labels,
          job.progress().samples_per_second());
  std::map<std::string, double> seconds;
  for (const v1::Member& member : job.members()) {
    seconds["compute"] += member.times().compute_seconds();
    seconds["load"] += member.times().load_seconds();
    seconds["wait"] += member.times().wait_seconds();
  }
  for (const auto& [activity, total] : seconds)
    out.Add("job_rank_seconds_total", "Time of all ranks in this generation.",
            with("activity", activity), total);
}

}  // namespace

std::string Measure(ClusterHost& cluster_host) {
  v1::ClusterStatus status = cluster_host.Status();
  Families out;
  out.Add("build_info", "The coordinator's version.", {{"version", status.version()}}, 1);
  out.Add("workers_needed", "The workers that the unfinished jobs need.", {},
          status.workers_needed());
  out.Add("workers_wanted", "The workers that the unfinished jobs could use.", {},
          status.workers_wanted());
  std::map<int, int> workers;
  for (const v1::Worker& worker : status.workers()) {
    ++workers[worker.state()];
    if (worker.has_gpu_health() && worker.state() != v1::Worker::lost) AddGpu(worker, out);
  }
  for (int state = 1; state <= v1::Worker::State_MAX; ++state)
    out.Add("workers", "Workers by state.", {{"state", v1::Worker::State_Name(state)}},
            workers[state]);
  for (int state = 1; state <= v1::Job::State_MAX; ++state) {
    const std::string& name = v1::Job::State_Name(state);
    out.Add("jobs", "Remembered jobs by state.", {{"state", name}},
            (*status.mutable_job_counts())[name]);
  }
  std::map<v1::Event::Kind, int64_t> events = cluster_host.EventCounts();
  for (const auto kind : {v1::Event::joined, v1::Event::left, v1::Event::lost, v1::Event::fault,
                          v1::Event::regrouped})
    out.Add("events_total", "Events since the coordinator started.",
            {{"kind", v1::Event::Kind_Name(kind)}}, events[kind]);
  for (const v1::Job& job : status.jobs()) {
    if (!IsFinal(job.state())) AddJob(job, out);
  }
  return out.Text();
}

}  // namespace ddp::coordinator
