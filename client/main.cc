#include <unistd.h>

#include <iostream>
#include <map>

#include <CLI/CLI.hpp>

#include "client/commands/commands.h"
#include "client/commands/completion.h"
#include "common/base/text.h"
#include "common/job/json.h"
#include "common/os/files.h"
#include "common/rpc/rpc.h"
#include "common/rpc/settings.h"

namespace ddp {
namespace {

constexpr int kUsageError = 2;

using Command = absl::StatusOr<int> (*)(const CommandLine&);

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", DDP_VERSION);
    app_.require_subcommand(0, 1);
    AddSharedFlags(app_);
    AddSubmit();
    AddRun();
    AddAdvice();
    AddModelTools();
    AddAdministration();
    Add("top", "Watch the cluster", Top).add_flag("--once", line_.once, "Print it once");
    CLI::App& download = Add("download", "Fetch an ended job's results", Download);
    download.add_option("JOB", line_.job_id, "A job's id")->required();
    download.add_option("FOLDER,-o,--output", line_.folder, "Where to put them (default: job-ID)");
    Add("status", "Show the cluster, or one job", ShowStatus)
        .add_option("JOB", line_.job_id, "A job's id");
    Add("jobs", "List the jobs", ShowJobs);
    Add("workers", "List the workers", ShowWorkers);
    CLI::App& scale = Add("scale", "Change a job's number of workers", Scale);
    scale.add_option("JOB", line_.job_id, "A job's id")->required();
    scale.add_option("WORKERS", line_.workers, "A number, or a range such as 2-8")->required();
    Add("pause", "Checkpoint a job and free its workers", Pause)
        .add_option("JOB", line_.job_id, "A job's id")
        ->required();
    Add("resume", "Continue a paused job", Resume)
        .add_option("JOB", line_.job_id, "A job's id")
        ->required();
    CLI::App& drain = Add("drain", "Move work off a worker, and keep it off", Drain);
    drain.add_option("WORKER", line_.worker_name, "A worker's name")->required();
    drain.add_flag("--undo", line_.undo, "Let a drained or quarantined worker work again");
    AddDoctor();
    CLI::App& logs = Add("logs", "Print a job's log", ShowLogs);
    logs.add_option("JOB", line_.job_id, "A job's id")->required();
    logs.add_flag("-f,--follow", line_.follow, "Keep printing until the job ends");
    Add("cancel", "Stop a job", Cancel).add_option("JOB", line_.job_id, "A job's id")->required();
  }

  int Run(int argc, char** argv) {
    if (argc > 1 && std::string(argv[1]) == "--complete")
      return std::cout << Complete(app_, {argv + 2, argv + argc}), 0;
    argc = TakeScriptWords(argc, argv);
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      line_.json = std::find(argv, argv + argc, std::string("--json")) != argv + argc;
      return Fail(absl::StrCat(error.what(), ". See --help."), kUsageError);
    }
    if (app_.get_subcommands().empty()) {
      std::cerr << app_.help();
      return kUsageError;
    }
    const CLI::App* command = app_.get_subcommands()[0];
    if (!command->get_subcommands().empty()) command = command->get_subcommands()[0];
    const absl::Status settled = ApplySettings(app_, ConfigFile(), command);
    const absl::StatusOr<int> exit_status = settled.ok() ? commands_.at(command)(line_) : settled;
    const absl::Status status = exit_status.ok() ? FlushOutput() : exit_status.status();
    return status.ok() ? *exit_status : Fail(status.message(), 1);
  }

 private:
  // All from the script's name on is the script's, whatever it looks like. Returns what is left.
  int TakeScriptWords(int argc, char** argv) {
    const CLI::App* scope = &app_;
    for (int at = 1; at < argc; ++at) {
      const std::string word = argv[at];
      if (word.starts_with('-') && word != "--") {
        const CLI::Option* option = scope->get_option_no_throw(word);
        if (option != nullptr && option->get_items_expected_min() > 0) ++at;
      } else if (scope == &app_) {
        if (word != "run") break;
        scope = app_.get_subcommand(word);
      } else {
        line_.run.words.assign(argv + at + (word == "--" ? 1 : 0), argv + argc);
        return at;
      }
    }
    return argc;
  }

  void AddRun() {
    CLI::App& run = Add("run", "Run a script on each worker, as torchrun does", ddp::Run);
    run.footer(
        "After the options come the script and its own arguments:\n  ddpctl run --local 2 train.py "
        "--lr 0.1");
    RunOptions& options = line_.run;
    run.add_option("--local,--nproc-per-node,--nproc_per_node", line_.local.workers,
                   "Run on this host: N workers, auto or gpu for one a GPU, cpu for one a core")
        ->type_name("N");
    run.add_flag("--standalone", options.standalone, "Run on this host, by default on one worker");
    run.add_option("--nnodes", options.nodes, "Only 1");
    run.add_option("--workers", line_.workers, "On a cluster: a number, or a range such as 2-8");
    run.add_option("--max-restarts,--max_restarts", options.max_restarts,
                   "How often to start again after a failure")
        ->check(CLI::Range(0, 1'000'000));
    run.add_flag("-m,--module", options.module, "Run a module, as python -m does")
        ->excludes(run.add_flag("--no-python,--no_python", options.no_python,
                                "Run a program that is no Python script"));
    run.add_option("--env", options.variables, "Set a variable; may be repeated")
        ->type_name("NAME=VALUE")
        ->allow_extra_args(false);
    run.add_option("--workdir", options.workdir,
                   "The folder to run in, and to ship to a cluster (default there: the script's)");
    run.add_flag("--no-ship", options.no_ship, "The workers see this folder under the same path");
    run.add_option("--output", options.output,
                   "The folder for a ddpctl.Job's checkpoints and results");
    run.add_flag("--resume", line_.resume, "Continue from the checkpoints in the output");
    run.add_flag("--detach", line_.detach, "Return once the job is queued");
    AddOverrides(run);
  }

  void AddDoctor() {
    CLI::App& doctor = Add("doctor", "Check this host's GPUs and their libraries", Doctor);
    CLI::Option* plan =
        doctor
            .add_option("--plan", line_.job_file,
                        "Instead, ask cuDNN how it would run this job; needs no GPU")
            ->type_name("FILE");
    doctor.add_option("--gpu", line_.gpu, "The GPU to plan for")
        ->check(CLI::IsMember({"h100", "a100"}))
        ->capture_default_str()
        ->needs(plan);
    AddOverrides(doctor);
    doctor.get_option("--set")->needs(plan);
  }

  void AddJobFile(CLI::App& command) {
    command.add_option("FILE", line_.job_file, "The job file, YAML or JSON")->required();
    AddOverrides(command);
  }

  void AddOverrides(CLI::App& command) {
    command
        .add_option("--set", line_.overrides,
                    "Override a key, such as optimizer.lr=0.1; may be repeated")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
  }

  void AddAdvice() {
    AdviceOptions& options = line_.advice;
    CLI::App& plan = Add("plan", "Predict a job's memory and speed under each strategy", Plan);
    CLI::App& compare =
        Add("compare", "Time a job under each strategy and number of workers", Compare);
    for (CLI::App* command : {&plan, &compare}) {
      AddJobFile(*command);
      command
          ->add_option("--local", line_.local.workers,
                       "For N workers on this host, not the cluster's")
          ->type_name("N|auto");
    }
    const auto list = [](CLI::Option* option) {
      return option->delimiter(',')->allow_extra_args(false);
    };
    list(plan.add_option("--hardware", options.hardware,
                         "For described workers, each with this memory"))
        ->type_name("4x20GB,1x80GB");
    plan.add_option("--link", options.link,
                    "A second's traffic between two workers (default: as within a host, or 10Gbit "
                    "between hosts)")
        ->type_name("25Gbit");
    plan.add_option("--speed", options.speed,
                    "How many times as fast as this host's device each worker is")
        ->check(CLI::Range(1e-3, 1e6));
    list(compare.add_option("--workers", options.worker_counts,
                            "The counts to try (default: 1, 2, 4 and so on)"))
        ->check(CLI::Range(1, 4096));
    list(compare.add_option("--batch", options.batches,
                            "Global batches to try (default: the job's)"))
        ->check(CLI::Range(1, 1 << 24));
    list(compare.add_option("--strategies", options.strategies, "Default: all"))
        ->check(CLI::IsMember({"ddp", "sharded", "data_parallel", "model_parallel"}));
    compare
        .add_option("--steps", options.steps,
                    "Steps for each trial (default: about three seconds' worth)")
        ->check(CLI::Range(1, 1'000'000));
    compare.add_option("--report", options.report, "The HTML file to write")->capture_default_str();
  }

  void AddModelTools() {
    CLI::App& inspect = Add(
        "inspect", "List a model's inputs, parameters, cost and unsupported operators", Inspect);
    inspect.add_option("MODEL", line_.model, "An ONNX file")->required();
    inspect
        .add_option("--shape", line_.sample_shape, "One sample's shape, if the file leaves it open")
        ->type_name("3,224,224")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->check(CLI::Range(1, 1 << 24));
    CLI::App& evaluate = Add("evaluate", "Score a trained model, on this host", Evaluate);
    CLI::App& predict = Add("predict", "Run a trained model on new samples, on this host", Predict);
    for (CLI::App* command : {&evaluate, &predict}) {
      AddJobFile(*command);
      command->add_option("INPUTS", line_.inputs, "As in data.test.inputs, which is the default");
      command->add_option("--labels", line_.labels, "Their labels, if they do not hold them");
      command->add_option("--weights", line_.weights,
                          "A safetensors file (default: the job's result)");
    }
    predict.add_flag("--raw", line_.raw_outputs,
                     "Print the model's outputs, not the likeliest classes");
  }

  void AddAdministration() {
    CLI::App& init = Add("init", "Make a cluster's certificates and first tokens", Init);
    init.add_option("FOLDER", line_.folder, "Where to put them; what is there already is kept")
        ->required();
    init.add_option(
            "--host", line_.hosts,
            "A name or address of the coordinator; may be repeated (default: this host's name)")
        ->delimiter(',')
        ->allow_extra_args(false);
    CLI::App* token =
        app_.add_subcommand("token", "Manage a secured cluster's tokens")->require_subcommand(1);
    CLI::App& create = Add("create", "Print a new token", CreateToken, token);
    create.add_option("NAME", line_.token_name, "Whose it is")->required();
    create.add_option("--role", line_.role)
        ->transform(CLI::IsMember({"viewer", "user", "worker", "admin"}, CLI::ignore_case))
        ->capture_default_str();
    Add("list", "List the tokens' names and roles", ListTokens, token);
    Add("revoke", "End a token, and its open connections", RevokeToken, token)
        .add_option("NAME", line_.token_name, "Whose it is")
        ->required();
  }

  void AddSubmit() {
    CLI::App& submit = Add("submit", "Train a job, and follow it to its end", Submit);
    AddJobFile(submit);
    CLI::Option* local =
        submit
            .add_option("--local", line_.local.workers,
                        "Run on a private cluster on this host: N workers, or auto for one a GPU")
            ->type_name("N|auto");
    submit
        .add_option("--threads", line_.local.threads,
                    "Threads for each local worker (default: its share of the cores)")
        ->check(CLI::Range(1, 1024))
        ->needs(local);
    submit.add_flag("--resume", line_.resume, "Continue from the checkpoints in the job's output");
    submit.add_flag("--trace", line_.trace,
                    "Write a timeline of the last steps, which Perfetto opens");
    submit.add_flag("--profile", line_.profile, "List the time and speed of each kind of kernel");
    submit.add_flag("--detach", line_.detach, "Return once the job is queued")->excludes(local);
  }

  CLI::App& Add(const std::string& name, const std::string& purpose, Command command,
                CLI::App* parent = nullptr) {
    CLI::App* subcommand = (parent != nullptr ? parent : &app_)->add_subcommand(name, purpose);
    AddSharedFlags(*subcommand);
    commands_[subcommand] = command;
    return *subcommand;
  }

  void AddSharedFlags(CLI::App& app) {
    AddAccessFlags(app, line_.coordinator);
    app.add_option("--config", line_.config,
                   "A YAML file with those three flags (default: ~/.config/ddpctl/config.yaml)")
        ->type_name("PATH");
    app.add_flag("--json", line_.json, "Print JSON");
  }

  int Fail(absl::string_view message, int exit_status) const {
    std::cerr << "error: " << Printable(message) << '\n';
    if (line_.json) std::cout << ErrorJson(Printable(message)) << '\n';
    return exit_status;
  }

  std::string ConfigFile() const {
    if (!line_.config.empty()) return line_.config;
    for (const std::string& file :
         {ConfigFolder() + "/config.yaml", std::string("/etc/ddpctl/config.yaml")}) {
      if (access(file.c_str(), F_OK) == 0) return file;
    }
    return "";
  }

  CLI::App app_{
      "Trains neural networks on a cluster, with the same result on any number of workers.",
      "ddpctl"};
  CommandLine line_;
  std::map<const CLI::App*, Command> commands_;
};

}  // namespace
}  // namespace ddp

int main(int argc, char** argv) {
  ddp::SilenceGrpcLog();
  return ddp::Parser().Run(argc, argv);
}
