// Which workers a Job can use.

#include "common/job/object_path.h"
#include "common/net/endpoint.h"
#include "coordinator/core/job.h"

namespace ddp::coordinator {

bool Job::Suits(const v1::Hello& hello) const {
  if (restarts_.IsBarred(hello.name()) || (IsCommand() && !hello.allows_commands())) return false;
  if (!members().empty() && members().begin()->second.info->hello.protocol() != hello.protocol())
    return false;
  if (cut_off_.contains(hello.host_id()) && cut_off_.at(hello.host_id()).until > 0) return false;
  if (stored().migrating()) return members().empty() && CouldMigrateTo(hello);
  const v1::Device& device = hello.device();
  if (device.failed_probe() && !IsCommand() && !job().spec().mix_fingerprints()) return false;
  if (!stored().has_placement())
    return job().spec().device() == "auto" || job().spec().device() == device.kind();
  if (device.kind() != stored().placement().kind()) return false;
  if (job().spec().mix_fingerprints() || ComputesAlike(device)) return true;
  const bool is_exact_script = (job().attached() && job().exact()) || job().spec().has_world_size();
  return !is_exact_script && device.fingerprint() == stored().placement().fingerprint();
}

bool Job::ComputesAlike(const v1::Device& device) const {
  const v1::Placement& placement = stored().placement();
  return placement.script_fingerprint().empty()
             ? device.fingerprint() == placement.fingerprint()
             : ScriptFingerprint(job().spec(), device) == placement.script_fingerprint();
}

bool Job::Accepts(const WorkerInfo& info) const {
  if (info.hello.protocol() < kProtocolWithStacks &&
      (!job().spec().requirements_lock().empty() || UsesObjects(job().spec())))
    return false;
  const bool ships_a_folder = IsCommand() && job().spec().ship();
  if (job().spec().has_world_size() || !job().spec().shard().empty())
    return Suits(info.hello) && info.hello.protocol() >= kProtocolWithWorldSize;
  return Suits(info.hello) &&
         (!ships_a_folder || info.hello.protocol() >= kProtocolWithFolderArtifacts);
}

std::string Job::WhyUnlike(const v1::Hello& hello) const {
  const v1::Device& device = hello.device();
  const v1::Placement& placement = stored().placement();
  if (IsCommand() || job().spec().mix_fingerprints()) return "";
  if (device.failed_probe()) {
    return absl::StrCat("worker ", hello.name(), " computes other bits than it should (",
                        device.fingerprint(), ")");
  }
  if (device.kind() != placement.kind() || ComputesAlike(device)) return "";
  return absl::StrCat("worker ", hello.name(), " has the fingerprint \"", device.fingerprint(),
                      "\", and the job has \"", placement.fingerprint(), "\"");
}

std::string Job::WhyNot(const v1::Hello& hello) const {
  if (Suits(hello) || stored().migrating() || restarts_.IsBarred(hello.name())) return "";
  if (cut_off_.contains(hello.host_id()) && cut_off_.at(hello.host_id()).until > 0)
    return absl::StrCat("the network has cut ", hello.host(),
                        " off from its other hosts, and will be tried again");
  const std::string why = WhyUnlike(hello);
  if (!has_begun() || !CouldMigrateTo(hello)) return why;
  return absl::StrCat(
      why.empty() ? "worker " + hello.name() + " computes other bits than the job began with" : why,
      ". `ddpctl migrate ", job().id(), "` moves the job there, and gives up its exactness");
}

void Job::NoteIfUnlike(const v1::Hello& hello, EventContext& context) {
  const std::string why = WhyUnlike(hello);
  if (why.empty() || stored().migrating() || !refusals_.insert(why).second) return;
  record_.Announce(v1::Event::fault, hello.name(), "turned away: " + why, context);
}

bool Job::CouldMigrateTo(const v1::Hello& hello) const {
  const v1::Device& device = hello.device();
  return stored().has_placement() && !ComputesAlike(device) &&
         (job().spec().device() == "auto" || job().spec().device() == device.kind()) &&
         (IsCommand() ? hello.allows_commands() : !device.failed_probe());
}

std::string Job::MissingHost() const {
  const std::string& host = stored().checkpoint().host();
  const auto is_there = [&](const auto& entry) {
    return !entry.second.leaving && entry.second.info->hello.host() == host;
  };
  return needs_its_host_ && std::ranges::none_of(members(), is_there) ? host : "";
}

}  // namespace ddp::coordinator
