#pragma once

#include "common/net/message_socket.h"
#include "worker/launcher/environment.h"
#include "worker/launcher/python_environment.h"
#include "worker/launcher/python_hook.h"
#include "worker/launcher/running_command.h"
#include "worker/launcher/store_server.h"
#include "worker/launcher/work_folder.h"

namespace ddp {

// Stands in for a trainer toward the daemon, and runs the job's command.
//
// A command is started anew in each generation, with torchrun's variables. One that attaches, by
// creating a ddpctl.Job, is told of each generation instead, and speaks as a trainer itself.
class Launcher {
 public:
  explicit Launcher(WorkerDevice device) : device_(std::move(device)) {}

  // Returns when the command is gone, and the daemon has been told why.
  void Run();

 private:
  absl::Status Prepare();
  absl::Status ObtainEnvironment();
  absl::Status Start();
  absl::Status OpenStore();
  void AwaitNews();
  absl::Status Advance();

  void OnCommand(const v1::TrainerCommand& command);
  void Attach();
  void OnScriptEvent();
  void TakeSignals();
  bool WasEndedFromOutside(const absl::Status& ending);
  void ReportWhereabouts();
  void ReportIfDying();
  void OnEnding(const absl::Status& ending);
  void OnFailure(const absl::Status& ending);
  void Log(const std::string& line, bool standard_error, std::optional<int> rank = {});
  void ListWrittenFiles();
  void Exit(v1::TrainerExit::Cause cause, const std::string& error = "");

  const WorkerDevice device_;
  MessageSocket daemon_{UniqueFd(kTrainerControlFd)};
  UniqueFd signals_;
  std::string link_name_;
  UniqueFd listener_;
  v1::Prepare job_;
  std::optional<WorkFolder> folder_;
  std::optional<PythonEnvironment> python_environment_;
  std::optional<PythonHook> python_hook_;
  std::unique_ptr<StoreServer> store_;

  v1::Assignment assignment_;
  int port_ = 0;                             // Of this generation, once it is known.
  bool started_in_generation_ = false;       // Otherwise what runs is from an earlier generation.
  std::vector<v1::TrainerCommand> backlog_;  // For a script that has yet to attach.
  bool stopping_ = false;
  v1::Stop stop_;
  bool saving_ = false;      // The script stops by itself.
  bool terminated_ = false;  // This process has had a SIGTERM.

  std::optional<RunningCommand> command_;
  std::optional<MessageSocket> script_;
  std::optional<int> first_rank_;  // Of its processes, if the job has fixed ranks.
  bool attached_ = false;
  bool reported_dying_ = false;
  std::optional<v1::TrainerExit> farewell_;  // The script's.

  v1::TrainerEvent heartbeat_;  // It repeats how the command ended.
  Stopwatch since_heartbeat_;
  Stopwatch since_look_;
  bool has_output_ = false;  // Since that look.
  std::optional<v1::TrainerExit> exit_;
};

}  // namespace ddp
