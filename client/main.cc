#include <unistd.h>

#include <iostream>
#include <map>

#include <CLI/CLI.hpp>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>

#include "client/commands/commands.h"
#include "client/commands/completion.h"
#include "client/commands/torchrun.h"
#include "common/base/text.h"
#include "common/job/job_check.h"
#include "common/job/json.h"
#include "common/os/files.h"
#include "common/rpc/rpc.h"
#include "common/rpc/settings.h"

namespace ddp {
namespace {

constexpr int kUsageError = 2;

// A subcommand, and the options that its flags fill.
template <typename Options>
struct Command {
  CLI::App& app;
  Options& options;
};

CLI::Option* AsList(CLI::Option* option) { return option->delimiter(',')->allow_extra_args(false); }

void AddJobId(CLI::App& command, std::string& id) {
  command.add_option("JOB", id, "A job's id")->required();
}

void AddForce(CLI::App& command, bool& force) {
  command.add_flag("--force", force, "Go ahead even if steps are lost");
}

void AddJobFilter(CLI::App& command, JobFilter& filter) {
  AsList(command.add_option("--state", filter.states, "Only the jobs in these states"))
      ->transform(CLI::IsMember({"queued", "starting", "running", "waiting", "paused", "stopping",
                                 "succeeded", "failed", "cancelled"},
                                CLI::ignore_case));
  command.add_option("--owner", filter.owner, "Only those of the token with this name");
  command.add_option("--name", filter.name, "Only those whose names fit, such as 'sweep-*'");
}

CLI::Option* AddOverrides(CLI::App& command, std::vector<std::string>& overrides) {
  return command
      .add_option("--set", overrides, "Override a key, such as optimizer.lr=0.1; may be repeated")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
}

void AddJobFile(CLI::App& command, JobFile& job) {
  command.add_option("FILE", job.path, "The job file, YAML or JSON")->required();
  AddOverrides(command, job.overrides);
}

void AddAdviceFlags(CLI::App& command, JobFile& job, LocalOptions& local) {
  AddJobFile(command, job);
  command.add_option("--local", local.workers, "For N workers on this host, not the cluster's")
      ->type_name("N|auto");
}

void AddInferenceFlags(CLI::App& command, InferenceOptions& options) {
  AddJobFile(command, options.job);
  CLI::Option* inputs = command.add_option("INPUTS", options.inputs, "As in data.test.inputs");
  command
      .add_option("--split", options.split, "The job's own data (default: test, else validation)")
      ->check(CLI::IsMember({"test", "validation"}))
      ->excludes(inputs);
  command.add_option("--labels", options.labels, "Their labels, if they do not hold them");
  command.add_option("--weights", options.weights,
                     "A safetensors file or a checkpoint (default: the job's result)");
}

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", DDP_VERSION);
    app_.require_subcommand(0, 1);
    AddSharedFlags(app_);
    AddSubmit();
    AddRun();
    AddCheck();
    AddPlan();
    AddCompare();
    AddModelTools();
    AddAdministration();
    AddWatching();
    AddSteering();
    AddDoctor();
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
      context_.json = std::find(argv, argv + argc, std::string("--json")) != argv + argc;
      return Fail(absl::StrCat(error.what(), ". See --help."), kUsageError);
    }
    if (app_.get_subcommands().empty()) {
      std::cerr << app_.help();
      return kUsageError;
    }
    const CLI::App* command = app_.get_subcommands()[0];
    if (!command->get_subcommands().empty()) command = command->get_subcommands()[0];
    const absl::Status settled = ApplySettings(app_, ConfigFile(), command);
    const ExitStatus exit_status = settled.ok() ? commands_.at(command)() : settled;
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
        if (!script_words_.contains(word)) break;
        scope = app_.get_subcommand(word);
      } else {
        script_words_.at(scope->get_name())
            ->assign(argv + at + (word == "--" ? 1 : 0), argv + argc);
        return at;
      }
    }
    return argc;
  }

  static void AddTorchrunFlags(CLI::App& run, RunOptions& options) {
    const std::string group = "As torchrun's";
    run.add_option("--nnodes", options.nodes)->group(group);
    for (const TorchrunFlag& flag : kTorchrunFlags) {
      const std::string name = flag.name;
      std::string names = "--" + name;
      if (absl::StrContains(name, '-')) names += ",--" + absl::StrReplaceAll(name, {{"-", "_"}});
      if (name == "redirects" || name == "tee") names += ",-" + name.substr(0, 1);
      std::string& value = options.torchrun[name];
      (flag.has_value ? run.add_option(names, value) : run.add_flag_callback(names, [&value] {
        value = "1";
      }))->group(group);
    }
  }

  void AddRun() {
    const auto [run, options] =
        Add("run", "Run a script on each worker, as torchrun does", ddp::Run);
    run.footer(
        "After the options come the script and its own arguments:\n  ddpctl run --local 2 train.py "
        "--lr 0.1");
    script_words_["run"] = &options.words;
    run.add_option("--local,--nproc-per-node,--nproc_per_node,--nproc",
                   options.launch.local.workers,
                   "Run on this host: N workers, auto or gpu for one a GPU, cpu for one a core")
        ->type_name("N");
    run.add_flag("--standalone", options.standalone, "Run on this host, by default on one worker");
    run.add_flag("--exact", options.exact,
                 "Make Hugging Face's and Lightning's Trainer exact and elastic");
    run.add_option("--world-size,--world_size", options.world_size,
                   "How many devices the script's batch size was written for")
        ->check(CLI::Range(1, kMaxWorkers));
    AddTorchrunFlags(run, options);
    run.add_option("--workers", options.workers, "On a cluster: a number, or a range such as 2-8");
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
    run.add_option("--requirements", options.requirements,
                   "Run in an environment that each host builds from this file")
        ->type_name("FILE");
    run.add_flag("--no-ship", options.no_ship, "The workers see this folder under the same path");
    run.add_option("--output", options.output,
                   "The folder or s3:// prefix for a ddpctl.Job's checkpoints and results");
    run.add_flag("--resume", options.launch.resume, "Continue from the checkpoints in the output");
    run.add_flag("--detach", options.launch.detach, "Return once the job is queued");
    AddOverrides(run, options.overrides);
  }

  void AddCheck() {
    const auto [check, options] =
        Add("check", "See whether a ddpctl.Job script trains the same model in every way", Check);
    check.footer(
        "After the options come the script and its own arguments:\n  ddpctl check train.py --lr "
        "0.1");
    script_words_["check"] = &options.words;
    check.add_option("--steps", options.steps, "How many to compare; the kill comes half-way")
        ->check(CLI::Range(4, 1'000'000))
        ->capture_default_str();
  }

  void AddSubmit() {
    const auto [submit, options] = Add("submit", "Train a job, and follow it to its end", Submit);
    AddJobFile(submit, options.job);
    CLI::Option* local =
        submit
            .add_option("--local", options.launch.local.workers,
                        "Run on a private cluster on this host: N workers, or auto for one a GPU")
            ->type_name("N|auto");
    submit
        .add_option("--threads", options.launch.local.threads,
                    "Threads for each local worker (default: its share of the cores)")
        ->check(CLI::Range(1, 1024))
        ->needs(local);
    submit.add_flag("--resume", options.launch.resume,
                    "Continue from the checkpoints in the job's output");
    submit.add_flag("--reschedule", options.launch.reschedule,
                    "As --resume, but the schedule and the learning rate may have changed");
    submit.add_flag("--trace", options.trace,
                    "Write a timeline of the last steps, which Perfetto opens");
    submit.add_flag("--profile", options.profile, "List the time and speed of each kind of kernel");
    submit.add_flag("--detach", options.launch.detach, "Return once the job is queued")
        ->excludes(local);
  }

  void AddPlan() {
    const auto [plan, options] =
        Add("plan", "Predict a job's memory and speed under each strategy", Plan);
    AddAdviceFlags(plan, options.job, options.local);
    AsList(plan.add_option("--hardware", options.hardware,
                           "For described workers, each with this memory"))
        ->type_name("4x20GB,1x80GB");
    plan.add_option("--link", options.link,
                    "A second's traffic between two workers (default: as within a host, or 10Gbit "
                    "between hosts)")
        ->type_name("25Gbit");
    plan.add_option("--speed", options.speed,
                    "How many times as fast as this host's device each worker is")
        ->check(CLI::Range(1e-3, 1e6));
    plan.add_option("--gpu", options.gpu, "Instead, count a step's work on one such GPU")
        ->check(CLI::IsMember({"h100", "a100"}))
        ->excludes("--hardware", "--link", "--speed", "--local");
  }

  void AddCompare() {
    const auto [compare, options] =
        Add("compare", "Time a job under each strategy and number of workers", Compare);
    AddAdviceFlags(compare, options.job, options.local);
    AsList(compare.add_option("--workers", options.worker_counts,
                              "The counts to try (default: 1, 2, 4 and so on)"))
        ->check(CLI::Range(1, 4096));
    AsList(compare.add_option("--batch", options.batches,
                              "Global batches to try (default: the job's)"))
        ->check(CLI::Range(1, 1 << 24));
    AsList(compare.add_option("--strategies", options.strategies, "Default: all"))
        ->check(CLI::IsMember(
            {"ddp", "sharded", "parameter_server", "pipeline", "data_parallel", "model_parallel"}));
    compare
        .add_option("--steps", options.steps,
                    "Steps for each trial (default: about three seconds' worth)")
        ->check(CLI::Range(1, 1'000'000));
    compare.add_option("--report", options.report, "The HTML file to write")->capture_default_str();
  }

  void AddModelTools() {
    const auto inspect = Add(
        "inspect", "List a model's inputs, parameters, cost and unsupported operators", Inspect);
    inspect.app.add_option("MODEL", inspect.options.model, "An ONNX file")->required();
    AsList(inspect.app.add_option("--shape", inspect.options.sample_shape,
                                  "One sample's shape, if the file leaves it open"))
        ->type_name("3,224,224")
        ->check(CLI::Range(1, 1 << 24));
    const auto evaluate = Add("evaluate", "Score a trained model, on this host", Evaluate);
    AddInferenceFlags(evaluate.app, evaluate.options);
    const auto predict =
        Add("predict", "Run a trained model on new samples, on this host", Predict);
    AddInferenceFlags(predict.app, predict.options);
    predict.app.add_flag("--raw", predict.options.raw_outputs,
                         "Print the model's outputs, not the likeliest classes");
    const auto [reproduce, options] =
        Add("reproduce", "Replay a part of a finished run on this host, and compare the bits",
            Reproduce);
    reproduce.add_option("OUTPUT", options.output, "The run's output folder")->required();
    reproduce
        .add_option("--from", options.from,
                    "0 or a checkpoint's step (default: the last that another follows)")
        ->type_name("STEP")
        ->check(CLI::NonNegativeNumber);
    reproduce
        .add_option("--job", options.job.path,
                    "A job file that says where the model and the data are now")
        ->type_name("FILE");
  }

  void AddAdministration() {
    const auto init = Add("init", "Make a cluster's certificates and first tokens", Init);
    init.app
        .add_option("FOLDER", init.options.folder,
                    "Where to put them; what is there already is kept")
        ->required();
    AsList(init.app.add_option(
        "--host", init.options.hosts,
        "A name or address of the coordinator; may be repeated (default: this host's name)"));
    const auto backup =
        Add("backup", "Copy a running coordinator's jobs, tokens and files", BackUp);
    backup.app.add_option("FOLDER", backup.options.folder, "A new folder")->required();
    CLI::App* token =
        app_.add_subcommand("token", "Manage a secured cluster's tokens")->require_subcommand(1);
    const auto create = Add("create", "Print a new token", CreateToken, token);
    create.app.add_option("NAME", create.options.name, "Whose it is")->required();
    create.app.add_option("--role", create.options.role)
        ->transform(CLI::IsMember({"viewer", "user", "worker", "admin"}, CLI::ignore_case))
        ->capture_default_str();
    create.app.add_option("--max-priority", create.options.max_priority,
                          "The highest that a user's job may have");
    create.app.add_option("--max-workers", create.options.max_workers,
                          "The most that a user's jobs may have together");
    Add("list", "List the tokens' names and roles", ListTokens, token);
    const auto revoke = Add("revoke", "End a token, and its open connections", RevokeToken, token);
    revoke.app.add_option("NAME", revoke.options.name, "Whose it is")->required();
  }

  void AddWatching() {
    const auto status = Add("status", "Show the cluster, or one job", ShowStatus);
    status.app.add_option("JOB", status.options.job_id, "A job's id");
    const auto jobs = Add("jobs", "List the jobs", ShowJobs);
    AddJobFilter(jobs.app, jobs.options);
    jobs.app.add_option("--last", jobs.options.last, "Only the latest N of those")
        ->type_name("N")
        ->check(CLI::Range(1, 1'000'000));
    const auto stacks = Add("stacks", "Show where each of a job's ranks is now", ShowStacks);
    AddJobId(stacks.app, stacks.options.job_id);
    Add("workers", "List the workers", ShowWorkers);
    const auto top = Add("top", "Watch the cluster", Top);
    top.app.add_flag("--once", top.options.once, "Print it once");
    const auto logs = Add("logs", "Print a job's log", ShowLogs);
    AddJobId(logs.app, logs.options.job_id);
    logs.app.add_flag("-f,--follow", logs.options.follow, "Keep printing until the job ends");
    const auto download = Add("download", "Fetch an ended job's results", Download);
    AddJobId(download.app, download.options.job_id);
    download.app.add_option("FOLDER,-o,--output", download.options.folder,
                            "Where to put them (default: job-ID)");
  }

  void AddSteering() {
    const auto scale = Add("scale", "Change a job's number of workers", Scale);
    AddJobId(scale.app, scale.options.job_id);
    scale.app.add_option("WORKERS", scale.options.workers, "A number, or a range such as 2-8")
        ->required();
    AddForce(scale.app, scale.options.force);
    for (const auto& command :
         {Add("pause", "Checkpoint a job and free its workers", Pause),
          Add("resume", "Continue a paused job", Resume),
          Add("migrate", "Move a job to workers that compute other bits, as after an upgrade",
              Migrate)}) {
      AddJobId(command.app, command.options.job_id);
      AddForce(command.app, command.options.force);
    }
    const auto cancel = Add("cancel", "Stop jobs", Cancel);
    cancel.app.add_option("JOB", cancel.options.job_ids, "The jobs' ids");
    AddJobFilter(cancel.app, cancel.options.filter);
    const auto drain = Add("drain", "Move work off a worker, and keep it off", Drain);
    drain.app.add_option("WORKER", drain.options.worker_name, "A worker's name")->required();
    drain.app.add_flag("--undo", drain.options.undo,
                       "Let a drained or quarantined worker work again");
    AddForce(drain.app, drain.options.force);
  }

  void AddDoctor() {
    const auto [doctor, options] =
        Add("doctor", "Check this host's GPUs and their libraries", Doctor);
    CLI::Option* plan =
        doctor
            .add_option("--plan", options.job.path,
                        "Instead, ask cuDNN how it would run this job; needs no GPU")
            ->type_name("FILE");
    doctor.add_option("--gpu", options.gpu, "The GPU to plan for")
        ->check(CLI::IsMember({"h100", "a100"}))
        ->capture_default_str()
        ->needs(plan);
    AddOverrides(doctor, options.job.overrides)->needs(plan);
  }

  template <typename Options>
  Command<Options> Add(const std::string& name, const std::string& purpose,
                       ExitStatus (*run)(const Context&, const Options&),
                       CLI::App* parent = nullptr) {
    CLI::App* subcommand = (parent != nullptr ? parent : &app_)->add_subcommand(name, purpose);
    AddSharedFlags(*subcommand);
    const auto options = std::make_shared<Options>();
    commands_[subcommand] = [this, run, options] { return run(context_, *options); };
    return {*subcommand, *options};
  }

  void AddSharedFlags(CLI::App& app) {
    AddAccessFlags(app, context_.coordinator);
    app.add_option("--config", config_,
                   "A YAML file with those three flags (default: ~/.config/ddpctl/config.yaml)")
        ->type_name("PATH");
    app.add_flag("--json", context_.json, "Print JSON");
  }

  int Fail(absl::string_view message, int exit_status) const {
    std::cerr << "error: " << Printable(message) << '\n';
    if (context_.json) std::cout << ErrorJson(Printable(message)) << '\n';
    return exit_status;
  }

  std::string ConfigFile() const {
    if (!config_.empty()) return config_;
    for (const std::string& file :
         {ConfigFolder() + "/config.yaml", std::string("/etc/ddpctl/config.yaml")}) {
      if (access(file.c_str(), F_OK) == 0) return file;
    }
    return "";
  }

  CLI::App app_{
      "Trains neural networks on a cluster, with the same result on any number of workers.",
      "ddpctl"};
  Context context_;
  std::string config_;
  std::map<std::string, std::vector<std::string>*> script_words_;  // By command.
  std::map<const CLI::App*, std::function<ExitStatus()>> commands_;
};

}  // namespace
}  // namespace ddp

int main(int argc, char** argv) {
  ddp::SilenceGrpcLog();
  return ddp::Parser().Run(argc, argv);
}
