#include <filesystem>
#include <set>

#include <absl/strings/match.h>
#include <google/protobuf/descriptor.h>

#include "common/job/checker.h"

namespace ddp {
namespace {

constexpr size_t kLargestCommand = 128 << 10;  // The kernel's limit for one argument.
constexpr size_t kLargestLock = 256 << 10;

bool IsPassable(const std::string& text) { return IsUtf8(text) && !absl::StrContains(text, '\0'); }

// The script, where an interpreter runs one.
std::string NameFor(const v1::JobSpec& spec) {
  const auto& words = spec.command();
  const auto script = std::find_if(words.begin(), words.end(),
                                   [](const std::string& word) { return word.ends_with(".py"); });
  const bool is_module = words.size() > 2 && words[1] == "-m";
  const std::filesystem::path path = is_module               ? words[2]
                                     : script != words.end() ? *script
                                                             : words[0];
  return Printable(path.filename().string().substr(0, 50));
}

}  // namespace

void CheckCommand(Checker& check, v1::JobSpec& spec) {
  static const std::set<std::string> kKeys = {"name",
                                              "command",
                                              "env",
                                              "workdir",
                                              "ship",
                                              "workers",
                                              "device",
                                              "output",
                                              "resume",
                                              "priority",
                                              "mix_fingerprints",
                                              "max_restarts",
                                              "stall_timeout",
                                              "requirements",
                                              "requirements_lock",
                                              "checkpoint",
                                              "memory_limit",
                                              "exact",
                                              "world_size",
                                              "shard"};
  std::vector<const google::protobuf::FieldDescriptor*> given;
  spec.GetReflection()->ListFields(spec, &given);
  for (const auto* field : given) {
    check.Require(kKeys.contains(field->name()), field->name(),
                  "is for a job with a model, and this one has a command. Remove it, and set it in "
                  "the script.");
  }
  check.Require(!spec.command(0).empty(), "command", "begins with an empty word. Name a program.");
  size_t bytes = 0;
  for (const std::string& word : spec.command()) {
    check.Require(IsPassable(word), "command", "holds ", Quoted(word),
                  ". Use UTF-8 text without zero bytes.");
    bytes += word.size() + 1;
  }
  for (const auto& [name, value] : spec.env()) {
    check.Require(!name.empty() && Printable(name) == name && !absl::StrContains(name, '=') &&
                      IsPassable(value),
                  "env", "has the variable ", Quoted(name),
                  ". Use a name without =, and UTF-8 text without zero bytes.");
    bytes += name.size() + value.size() + 2;
  }
  check.Require(bytes <= kLargestCommand, "command", "and env hold more than ",
                FormatBytes(kLargestCommand), ". Put the settings in a file.");
  check.Path("workdir", spec.workdir(), "the folder to run in");
  if (!spec.requirements().empty())
    check.Path("requirements", spec.requirements(), "a requirements file");
  check.Require(
      spec.requirements_lock().size() <= kLargestLock && IsPassable(spec.requirements_lock()),
      "requirements", "resolves to more than ", FormatBytes(kLargestLock),
      ", or to what is not text.");
  if (spec.name().empty()) spec.set_name(NameFor(spec));
}

void CheckWorldSize(Checker& check, v1::JobSpec& spec) {
  v1::WorkerRange& workers = *spec.mutable_workers();
  if (!spec.shard().empty())
    check.Choose("shard", *spec.mutable_shard(), {"optimizer", "weights", "auto"});
  if (spec.exact() && !spec.has_world_size()) {
    check.Require(workers.min() == workers.max(), "world_size",
                  "is missing. With a range of workers, say with --world-size how many devices the "
                  "script's batch size was written for.");
    spec.set_world_size(workers.max());
  }
  if (spec.has_world_size()) check.Between("world_size", spec.world_size(), 1, kMaxWorkers);
  if (!HasFixedRanks(spec)) return;
  check.Require(spec.shard().empty(), "shard", "needs exact. Remove it, or give --exact.");
  check.Require(workers.min() <= spec.world_size(), "workers", "asks for ", workers.min(),
                ", but world_size has only ", Count(spec.world_size(), "rank"),
                " to give them. Ask for fewer.");
  workers.set_max(std::min(workers.max(), spec.world_size()));
}

}  // namespace ddp
