#include "worker/engine/parallel/stage_choice.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "common/base/text.h"

namespace ddp::engine {
namespace {

// The stage that would read each parameter first, were none read before its stage in `earliest`.
WeightStages FirstReaders(const Workload& workload, const Graph& graph, WeightStages earliest) {
  for (const Parameter& parameter : workload.model.parameters())
    earliest.emplace(parameter.offset, 0);
  for (const auto& [offset, stages] : StagedGraph(graph, earliest).Readers())
    earliest[offset] = *stages.begin();
  return earliest;
}

// Even stages, written as the job's `stages` would have them.
std::string EvenStages(const Workload& workload, const Graph& graph, int count) {
  const WeightStages stages = BalanceStages(graph, count, false);
  std::map<int, std::string> starts;
  for (const Parameter& parameter : workload.model.parameters()) {
    if (stages.contains(parameter.offset))
      starts.emplace(stages.at(parameter.offset), parameter.name);
  }
  const auto name = [](std::string* out, const auto& start) { *out += start.second; };
  return absl::StrCat("With stages: ", starts.size(), ", they would begin at ",
                      absl::StrJoin(starts, ", ", name), ".");
}

WeightStages ByPatterns(const Workload& workload, const Graph& graph) {
  const auto& entries = workload.spec.stages();
  const std::vector<Parameter>& parameters = workload.model.parameters();
  WeightStages named;
  for (int stage = 0; stage < entries.size(); ++stage) {
    for (const auto word : absl::StrSplit(entries[stage], ' ', absl::SkipEmpty())) {
      const std::string pattern(word);
      bool fits = false;
      for (const Parameter& parameter : parameters)
        fits |= parameter.Matches(pattern) &&
                named.emplace(parameter.offset, stage).first->second == stage;
      if (fits) continue;
      Refuse("stages has the pattern ", Quoted(pattern), ", which fits none of the ",
             Count(std::ssize(parameters), "parameter"),
             " that no earlier stage has. ddpctl inspect lists their names. ",
             EvenStages(workload, graph, entries.size()));
    }
  }
  WeightStages owners = FirstReaders(workload, graph, named);
  for (const Parameter& parameter : parameters) {
    const int owner = owners.at(parameter.offset);
    const auto wanted = named.find(parameter.offset);
    if (wanted == named.end() || wanted->second == owner) continue;
    Refuse("stages form a cycle: ", Quoted(parameter.name), " is in stage ", wanted->second + 1,
           " (", entries[wanted->second], "), but needs what stage ", owner + 1, " (",
           entries[owner], ") computes. List them in the order in which the data passes. ",
           EvenStages(workload, graph, entries.size()));
  }
  return owners;
}

}  // namespace

int StagesAskedFor(const v1::JobSpec& spec) {
  int count = 0;
  return spec.stages_size() == 1 && absl::SimpleAtoi(spec.stages(0), &count) ? count
                                                                             : spec.stages_size();
}

WeightStages ChooseStages(const Workload& workload, int64_t micro_batch, bool by_memory,
                          int& stages) {
  const Graph graph =
      Must(workload.GraphFor(Phase::kTrain, std::min(micro_batch, workload.train().size())));
  const int patterns = workload.spec.stages_size();
  WeightStages owners =
      patterns > 1 ? ByPatterns(workload, graph)
                   : FirstReaders(workload, graph, BalanceStages(graph, stages, by_memory));
  std::set<int> used;
  for (auto& [offset, stage] : owners)
    used.insert(stage = patterns > stages ? stage * stages / patterns : stage);
  for (auto& [offset, stage] : owners)
    stage = static_cast<int>(std::distance(used.begin(), used.find(stage)));
  stages = static_cast<int>(used.size());
  return owners;
}

}  // namespace ddp::engine
