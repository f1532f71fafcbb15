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

absl::Status MakePrivateFolder(const std::string& folder) {
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  return chmod(folder.c_str(), 0700) == 0 ? absl::OkStatus()
                                          : SystemError("cannot create " + folder);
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

JobSandbox::JobSandbox(v1::Prepare job, const Storage& storage, RemoteOutput::Report report,
                       const Roots& roots)
    : job_(std::move(job)),
      roots_(roots),
      storage_(storage),
      report_(std::move(report)),
      stager_(
          storage.store, storage.objects(),
          [this](const v1::Staging& progress) {
            v1::TrainerEvent event;
            *event.mutable_staging() = progress;
            report_(event);
          },
          [this](const std::string& key, const std::string& path) {
            return CompanionsOf(key, path, ruleset());
          }) {}

absl::StatusOr<std::shared_ptr<JobSandbox>> JobSandbox::Create(const v1::Prepare& job,
                                                               const Storage& storage,
                                                               RemoteOutput::Report report,
                                                               const Roots& roots) {
  const auto sandbox = std::make_shared<JobSandbox>(job, storage, std::move(report), roots);
  absl::Status made = sandbox->MakeFolders();
  if (made.ok()) made = sandbox->Confine();
  if (!made.ok())
    return BadInput(made.message(),
                    ". Point the worker's XDG_STATE_HOME at a folder that it may write to.");
  DDP_RETURN_IF_ERROR(sandbox->MakeCaches());
  return sandbox;
}

absl::Status JobSandbox::MakeFolders() {
  const v1::JobSpec& spec = job_.spec();
  if (!job_.upload_id().empty()) {
    DDP_ASSIGN_OR_RETURN(upload_, LeasedFolder::Create(OwnFolder("models")));
  }
  if (spec.ship() || IsObjectPath(spec.output())) {
    DDP_ASSIGN_OR_RETURN(checkpoint_, LeasedFolder::Create(OwnFolder("models")));
  }
  if (IsObjectPath(spec.output())) {
    DDP_ASSIGN_OR_RETURN(const ObjectPath path, ObjectPath::Parse(spec.output()));
    DDP_ASSIGN_OR_RETURN(local_output_, LeasedFolder::Create(OwnFolder("tmp")));
    own_output_ = local_output_->path();
    remote_output_ = std::make_unique<RemoteOutput>(storage_.store, path, job_, report_);
  } else if (spec.ship() && (!spec.resume() || job_.has_checkpoint()) && !spec.output().empty() &&
             !roots_.ClaimsForWriting(spec.output())) {
    own_output_ = OwnFolder("outputs") / fs::path(job_.run_id()).filename();
  }
  return absl::OkStatus();
}

absl::Status JobSandbox::Confine() {
  if (!roots_.confines()) return absl::OkStatus();
  DDP_ASSIGN_OR_RETURN(temporary_, LeasedFolder::Create(OwnFolder("tmp")));
  environment_["XDG_STATE_HOME"] = fs::absolute(StateFolder()).parent_path();
  environment_["HOME"] = environment_["TMPDIR"] = temporary_->path();
  std::vector<std::string> writable = {temporary_->path()};
  if (!own_output_.empty()) writable.push_back(own_output_);
  if (job_.spec().ship() && !job_.spec().command().empty()) writable.push_back(OwnFolder("work"));
  landlock_ = roots_.ToLandlock();
  if (landlock_ && landlock_->fd() < 0) return SystemError("cannot confine a trainer");
  for (const std::string& folder : writable) {
    DDP_RETURN_IF_ERROR(MakePrivateFolder(folder));
    if (landlock_) landlock_->Allow(folder, true);
  }
  if (landlock_ && upload_) landlock_->Allow(upload_->path(), false);
  if (landlock_ && checkpoint_) landlock_->Allow(checkpoint_->path(), false);
  return absl::OkStatus();
}

// The engine keeps what it has worked out from staged data beside that data.
absl::Status JobSandbox::MakeCaches() {
  const v1::JobSpec& spec = job_.spec();
  const auto open_up = [this](const char* variable, const std::string& folder) {
    if (const absl::Status made = MakePrivateFolder(folder); !made.ok())
      return BadInput(made.message(), ". Give the worker another --cache.");
    environment_[variable] = folder;
    if (landlock_) landlock_->Allow(folder, true);
    return absl::OkStatus();
  };
  if (spec.command().empty())
    return UsesObjects(spec) ? open_up("DDP_STAGED", storage_.objects().folder())
                             : absl::OkStatus();
  // If that fails, its cache is in its temporary home.
  if (!roots_.MayWrite(environment_.contains("XDG_CACHE_HOME")
                           ? fs::path(environment_["XDG_CACHE_HOME"]).lexically_normal()
                           : "") &&
      !open_up("XDG_CACHE_HOME", storage_.scripts_cache()).ok())
    environment_.erase("XDG_CACHE_HOME");
  if (spec.requirements_lock().empty()) return absl::OkStatus();
  environment_["DDP_CACHE_BYTES"] = absl::StrCat(storage_.cache_bytes);
  return open_up("DDP_ENVIRONMENTS", storage_.environments());
}

// A job that has not begun may have the wrong address. One that has can only wait.
Patience JobSandbox::PatienceWithStore(const std::stop_token& stop) const {
  if (!job_.is_under_way()) return {stop};
  return {stop, [this, warned = std::make_shared<std::atomic<bool>>()](const absl::Status& status,
                                                                       double seconds) {
            constexpr double kSecondsBeforeWarning = 3;
            if (seconds < kSecondsBeforeWarning || warned->exchange(true)) return true;
            v1::TrainerEvent event;
            event.set_log("warning: waiting for the object store: " + Printable(status.message()));
            event.set_standard_error(true);
            report_(event);
            return true;
          }};
}

void JobSandbox::UploadCheckpoint(int64_t generation, const v1::CheckpointPlace& place) const {
  std::vector<ArtifactFile> files = CheckpointFiles({{place.job_number(), place}});
  if (files.empty()) return;
  for (ArtifactFile& file : OutputFiles()) {
    if (file.name.ends_with(".jsonl")) files.push_back(std::move(file));
  }
  remote_output_->Upload(generation, place, std::move(files));
}

absl::StatusOr<v1::Prepare> JobSandbox::Provision(const ArtifactClient& artifacts,
                                                  const std::stop_token& stop) {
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
  if (!own_output_.empty()) spec.set_output(own_output_);
  if (!own_output_.empty() && remote_output_ == nullptr) theirs.clear_output();
  DDP_RETURN_IF_ERROR(roots_.Check(theirs));
  DDP_RETURN_IF_ERROR(remote_output_ != nullptr ? remote_output_->Claim(PatienceWithStore(stop))
                                                : CheckOwner(theirs.output()));
  DDP_RETURN_IF_ERROR(stager_.Stage(spec, PatienceWithStore(stop)));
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
  const absl::Status kept =
      id.empty() ? absl::OkStatus() : artifacts.Fetch(id, checkpoint_->path(), stop);
  const Patience endless = {stop, [](const absl::Status&, double) { return true; }};
  DDP_RETURN_IF_ERROR(remote_output_ == nullptr
                          ? kept
                          : remote_output_->Fetch(checkpoint_->path(), job_.is_under_way()
                                                                           ? PatienceWithStore(stop)
                                                                           : endless));
  return checkpoint_->path();
}

void JobSandbox::Translate(v1::TrainerEvent& event) const {
  const auto restore = [&](std::string& text) {
    if (upload_) absl::StrReplaceAll({{upload_->path(), ""}}, &text);
    if (local_output_) absl::StrReplaceAll({{own_output_, job_.spec().output()}}, &text);
    stager_.Translate(text);
  };
  if (event.has_log()) restore(*event.mutable_log());
  if (event.has_exit()) restore(*event.mutable_exit()->mutable_error());
  if (!event.has_plan()) return;
  for (std::string& warning : *event.mutable_plan()->mutable_warnings()) restore(warning);
  if (own_output_.empty() || local_output_) return;
  event.mutable_plan()->add_warnings(Printable(absl::StrCat(
      "output is outside the workers' --write-root, so rank 0 keeps it in ", own_output_,
      ". The results come through the coordinator, as does a checkpoint when the job moves or "
      "pauses.")));
}

void JobSandbox::RemoveScratch() {
  stager_.Release();
  if (remote_output_ != nullptr) remote_output_->Close();
  for (const auto* folder : {&upload_, &checkpoint_, &temporary_, &local_output_}) {
    if (*folder) (*folder)->Remove();
  }
}

// This process is not confined, so each file is judged by where it turned out to be.
std::vector<ArtifactFile> JobSandbox::OutputFiles() const {
  std::vector<ArtifactFile> files;
  std::error_code ignored;
  const fs::path output =
      fs::canonical(own_output_.empty() ? job_.spec().output() : own_output_, ignored);
  if (own_output_.empty() && !roots_.MayWrite(output)) return files;
  for (const std::string& name : ListFolder(output)) AddFile(output, name, "", files);
  for (int number = 2; Exists(output / FolderOfJob(number)); ++number) {
    for (const std::string& name : ListFolder(output / FolderOfJob(number)))
      AddFile(output, fs::path(FolderOfJob(number)) / name, "", files);
  }
  return files;
}

std::vector<ArtifactFile> JobSandbox::ResultFiles(const v1::TrainerExit& exit) const {
  std::vector<ArtifactFile> files;
  if (!job_.spec().ship()) return files;
  if (exit.has_result() && !job_.spec().output().empty()) files = OutputFiles();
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
    if (output.empty() || !(roots_.MayWrite(output) || is_in(WorkFolderOf(job_.run_id())) ||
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
  if (local_output_) return "";
  return job_.spec().output().empty() ? WorkFolderOf(job_.run_id()).string() : own_output_;
}

}  // namespace ddp
