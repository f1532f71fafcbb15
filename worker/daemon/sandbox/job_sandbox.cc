#include "worker/daemon/sandbox/job_sandbox.h"

#include <sys/stat.h>

#include <filesystem>

#include <absl/strings/str_replace.h>

#include "common/base/text.h"
#include "common/job/job_output.h"
#include "common/job/shipped_folder.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

fs::path OwnFolder(const char* name) { return fs::absolute(StateFolder()) / name; }

bool Exists(const std::string& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

void Expire(const fs::path& parent, double days) {
  std::error_code ignored;
  for (const std::string& name : ListFolder(parent)) {
    auto latest = fs::last_write_time(parent / name, ignored);
    for (const std::string& entry : ListFolder(parent / name))
      latest = std::max(latest, fs::last_write_time(parent / name / entry, ignored));
    if (latest < fs::file_time_type::clock::now() -
                     std::chrono::duration<double, std::chrono::days::period>(days))
      fs::remove_all(parent / name, ignored);
  }
}

// A link must not make the worker send what the job could not read.
void AddFile(const fs::path& folder, const std::string& name, const std::string& prefix,
             std::vector<ArtifactFile>& files) {
  if (!IsUtf8(name) || !IsPlainRelativePath(name) || fs::path(name).filename() == kOwnerFile)
    return;
  absl::StatusOr<OpenFile> file = OpenRegularFile(folder / name);
  std::error_code ignored;
  if (file.ok() &&
      fs::read_symlink(absl::StrCat("/proc/self/fd/", file->fd.get()), ignored) == folder / name)
    files.push_back({prefix + name, *std::move(file)});
}

}  // namespace

void JobSandbox::Tidy(double keep_days) {
  for (const char* name : {"models", "tmp"}) LeasedFolder::RemoveAbandoned(OwnFolder(name));
  for (const char* name : {"models", "outputs", "tmp"}) Expire(OwnFolder(name), keep_days);
}

absl::StatusOr<std::shared_ptr<JobSandbox>> JobSandbox::Create(const v1::Prepare& job,
                                                               const Roots& roots) {
  const auto sandbox = std::make_shared<JobSandbox>(job, roots);
  const absl::Status made = sandbox->MakeFolders();
  if (made.ok()) return sandbox;
  return BadInput(made.message(),
                  ". Point the worker's XDG_STATE_HOME at a folder that it may write to.");
}

absl::Status JobSandbox::MakeFolders() {
  const v1::JobSpec& spec = job_.spec();
  if (!job_.upload_id().empty()) {
    DDP_ASSIGN_OR_RETURN(upload_, LeasedFolder::Create(OwnFolder("models")));
  }
  if (spec.ship()) {
    DDP_ASSIGN_OR_RETURN(checkpoint_, LeasedFolder::Create(OwnFolder("models")));
  }
  if (!roots_.confines()) return absl::OkStatus();
  DDP_ASSIGN_OR_RETURN(temporary_, LeasedFolder::Create(OwnFolder("tmp")));
  environment_["XDG_STATE_HOME"] = fs::absolute(StateFolder()).parent_path();
  environment_["HOME"] = environment_["TMPDIR"] = temporary_->path();
  std::vector<std::string> writable = {temporary_->path()};
  if (spec.ship() && (!spec.resume() || job_.has_checkpoint()) && !spec.output().empty() &&
      !roots_.ClaimsForWriting(spec.output()))
    writable.push_back(own_output_ = OwnFolder("outputs") / fs::path(job_.run_id()).filename());
  if (spec.ship() && !spec.command().empty()) writable.push_back(OwnFolder("work"));
  landlock_ = roots_.ToLandlock();
  if (landlock_ && landlock_->fd() < 0) return SystemError("cannot confine a trainer");
  for (const std::string& folder : writable) {
    std::error_code ignored;
    fs::create_directories(folder, ignored);
    if (chmod(folder.c_str(), 0700) != 0) return SystemError("cannot create " + folder);
    if (landlock_) landlock_->Allow(folder, true);
  }
  if (landlock_ && upload_) landlock_->Allow(upload_->path(), false);
  if (landlock_ && checkpoint_) landlock_->Allow(checkpoint_->path(), false);
  return absl::OkStatus();
}

absl::StatusOr<v1::Prepare> JobSandbox::Provision(const ArtifactClient& artifacts,
                                                  const std::stop_token& stop) const {
  v1::JobSpec theirs = job_.spec();  // Only the paths that stay as the job has them.
  v1::Prepare job = job_;
  v1::JobSpec& spec = *job.mutable_spec();
  if (spec.command().empty()) *job.mutable_submitted() = spec;
  if (upload_) {
    DDP_RETURN_IF_ERROR(Within("cannot fetch the job's files",
                               artifacts.Fetch(job_.upload_id(), upload_->path(), stop)));
    if (!spec.command().empty())
      job.set_folder_file(fs::path(upload_->path()) / kShippedFolderFile);
    const auto take = [&](std::string& path, std::string& left) {
      if (!path.empty() && IsPlainRelativePath(path.substr(1)) && Exists(upload_->path() + path))
        path.insert(0, upload_->path()), left.clear();
    };
    take(*spec.mutable_model(), *theirs.mutable_model());
    take(*spec.mutable_init(), *theirs.mutable_init());
  }
  if (!own_output_.empty()) spec.set_output(own_output_), theirs.clear_output();
  DDP_RETURN_IF_ERROR(roots_.Check(theirs));
  DDP_RETURN_IF_ERROR(CheckOwner(theirs.output()));
  for (const auto& [key, path] : DataPathsOf(spec, true)) {
    if (spec.ship() && !Exists(path)) {
      return BadInput(key, ": ", path,
                      " does not exist on this worker. Data is not uploaded: put it on shared ",
                      "storage, or under the same path on every host.");
    }
  }
  return job;
}

// A folder within another's output is theirs too.
absl::Status JobSandbox::CheckOwner(const std::string& output) const {
  if (output.empty() || job_.owner().empty() || job_.by_admin()) return absl::OkStatus();
  std::error_code ignored;
  for (fs::path folder = fs::weakly_canonical(output, ignored); folder.has_relative_path();
       folder = folder.parent_path()) {
    const std::string owner = ReadFile(folder / kOwnerFile, 1 << 12).value_or(job_.owner());
    if (owner != job_.owner())
      return BadInput("output: ", folder.string(),
                      " holds another user's job. Choose another folder. To start from their "
                      "weights, give those as init.");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> JobSandbox::FetchCheckpoint(const ArtifactClient& artifacts,
                                                        const std::string& id,
                                                        const std::stop_token& stop) const {
  if (!checkpoint_) return BadInput("the job has ship: false");
  DDP_RETURN_IF_ERROR(artifacts.Fetch(id, checkpoint_->path(), stop));
  return checkpoint_->path();
}

void JobSandbox::Translate(v1::TrainerEvent& event) const {
  const auto restore = [&](std::string& text) {
    if (upload_) absl::StrReplaceAll({{upload_->path(), ""}}, &text);
  };
  if (event.has_log()) restore(*event.mutable_log());
  if (event.has_exit()) restore(*event.mutable_exit()->mutable_error());
  if (!event.has_plan()) return;
  for (std::string& warning : *event.mutable_plan()->mutable_warnings()) restore(warning);
  if (own_output_.empty()) return;
  event.mutable_plan()->add_warnings(Printable(absl::StrCat(
      "output is outside the workers' --write-root, so rank 0 keeps it in ", own_output_,
      ". The results come through the coordinator, as does a checkpoint when the job moves or "
      "pauses.")));
}

void JobSandbox::RemoveScratch() const {
  for (const auto* folder : {&upload_, &checkpoint_, &temporary_}) {
    if (*folder) (*folder)->Remove();
  }
}

// This process is not confined, so each file is judged by where it turned out to be.
void JobSandbox::AddOutput(std::vector<ArtifactFile>& files) const {
  std::error_code ignored;
  const fs::path output =
      fs::canonical(own_output_.empty() ? job_.spec().output() : own_output_, ignored);
  if (own_output_.empty() && !roots_.MayWrite(output)) return;
  for (const std::string& name : ListFolder(output)) AddFile(output, name, "", files);
  for (int number = 2; Exists(output / FolderOfJob(number)); ++number) {
    for (const std::string& name : ListFolder(output / FolderOfJob(number)))
      AddFile(output, fs::path(FolderOfJob(number)) / name, "", files);
  }
}

std::vector<ArtifactFile> JobSandbox::ResultFiles(const v1::TrainerExit& exit) const {
  std::vector<ArtifactFile> files;
  if (!job_.spec().ship()) return files;
  if (exit.has_result() && !job_.spec().output().empty()) AddOutput(files);
  std::error_code ignored;
  const fs::path own = WorkFolderOf(job_.run_id());
  const fs::path work = fs::canonical(own.parent_path(), ignored) / own.filename();
  const std::string prefix = files.empty() ? "" : "workdir/";
  for (const std::string& name : exit.written()) AddFile(work, name, prefix, files);
  return files;
}

// The trainer names the folders, so each must be one that it could write to.
std::vector<ArtifactFile> JobSandbox::CheckpointFiles(
    const std::map<int, v1::CheckpointPlace>& by_job) const {
  std::vector<ArtifactFile> files;
  std::error_code ignored;
  for (const auto& [number, place] : by_job) {
    const fs::path output = fs::canonical(place.output(), ignored);
    const auto is_in = [&](const fs::path& own) {
      return IsWithin(output, fs::weakly_canonical(own.parent_path(), ignored) / own.filename());
    };
    if (!job_.spec().ship() || output.empty() ||
        !(roots_.MayWrite(output) || is_in(WorkFolderOf(job_.run_id())) ||
          (!own_output_.empty() && is_in(own_output_))))
      return {};
    const std::string prefix = number > 1 ? FolderOfJob(number) + "/" : "";
    const size_t before = files.size();
    AddFile(output, CheckpointName(place.step()), prefix, files);
    if (files.size() == before) return {};
    for (const std::string& name : ListFolder(output / ShardsName(place.step())))
      AddFile(output, fs::path(ShardsName(place.step())) / name, prefix, files);
  }
  return files;
}

std::string JobSandbox::OnlyPlaceOfResults() const {
  return job_.spec().output().empty() ? WorkFolderOf(job_.run_id()).string() : own_output_;
}

}  // namespace ddp
