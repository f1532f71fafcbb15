#include "common/job/job_file.h"

#include <absl/strings/str_replace.h>

#include "tests/support/helpers.h"

namespace ddp {
namespace {

constexpr char kJob[] = R"(model: nets/net.onnx
data:
  train: {inputs: ../x, labels: /data/y}
optimizer: {type: sgd, lr: 1e-3}
global_batch: 256
epochs: 10
output: out/
)";

class JobFile : public ::testing::Test {
 protected:
  absl::StatusOr<v1::JobSpec> Load(const std::string& text,
                                   const std::vector<std::string>& overrides = {}) {
    return LoadJobFile(folder_.Write("jobs/job.yaml", text), overrides);
  }

  static std::string Edited(const std::string& from, const std::string& to) {
    return absl::StrReplaceAll(kJob, {{from, to}});
  }

  TempFolder folder_;
};

TEST_F(JobFile, FillsDefaultsAndResolvesPathsFromItsFolder) {
  const v1::JobSpec spec = Load(kJob).value();
  EXPECT_EQ(spec.name(), "net");
  EXPECT_EQ(spec.model(), folder_.path() + "/jobs/nets/net.onnx");
  EXPECT_EQ(spec.data().train().inputs(0), folder_.path() + "/x");
  EXPECT_EQ(spec.data().train().labels(), "/data/y");
  EXPECT_EQ(spec.output(), folder_.path() + "/jobs/out");
  EXPECT_EQ(spec.optimizer().lr(), 0.001);
  EXPECT_EQ(spec.loss(), "cross_entropy");
  EXPECT_EQ(spec.device(), "auto");
  EXPECT_EQ(spec.workers().max(), 1);
  EXPECT_TRUE(spec.shuffle());
  EXPECT_FALSE(spec.data().has_test());
}

TEST_F(JobFile, TakesACommandInPlaceOfAModel) {
  const v1::JobSpec spec =
      Load("command: python3  src/train.py --lr 1e-3\nenv: {A: 010, b_C: 'x y'}", {"env.N.m==1"})
          .value();
  EXPECT_THAT(spec.command(), ElementsAre("python3", "src/train.py", "--lr", "1e-3"));
  EXPECT_EQ(spec.name(), "train.py");
  EXPECT_EQ(spec.workdir(), folder_.path() + "/jobs");
  EXPECT_EQ(spec.env().at("A") + spec.env().at("b_C") + spec.env().at("N.m"), "010x y=1");
  EXPECT_THAT(Load("command: ['my tool', '']").value().command(), ElementsAre("my tool", ""));

  const std::pair<std::string, std::string> refused[] = {
      {"command: a > log", "job.yaml:1: command holds \">\", but no shell"},
      {"command: a\nglobal_batch: 2", "job.yaml:2: global_batch is for a job with a model"},
      {"command: a\nenv: [A=1]", "job.yaml:2: env must be a group of keys"},
      {"command: a\nenv: {A: }", "env.A must be text"},
      {"command: a\nenv: {A=B: 1}", "Use a name without ="},
      {"command: ['']", "begins with an empty word"},
      {std::string(kJob) + "workdir: .", "workdir is for a job with a command"}};
  for (const auto& [text, complaint] : refused)
    EXPECT_THAT(ErrorOf(Load(text)), HasSubstr(complaint));
}

TEST_F(JobFile, ReadsFilesAsPeopleSaveThem) {
  std::string utf16 = "\xff\xfe";
  for (const char letter : std::string(kJob)) utf16 += {letter, '\0'};
  const std::string json =
      "{\n\t\"model\": \"nets/net.onnx\", \"data\": {\"train\": {\"inputs\": \"../x\", \"labels\": "
      "\"/data/y\"}},\n"
      "\t\"globalBatch\": 256.0, \"epochs\": \"10\", \"output\": \"out\"\n}";
  const std::string expected = Load(kJob).value().DebugString();
  for (const std::string& text :
       {"\xef\xbb\xbf" + std::string(kJob), Edited("\n", "\r\n"), Edited("\n", "\r"), utf16, json,
        Edited("sgd", "SGD"), Edited("global_batch", "Global-Batch"),
        Edited("epochs: 10", "epochs: 1e1  # ten"), "---\n" + std::string(kJob) + "...\n"}) {
    const auto spec = Load(text);
    EXPECT_EQ(spec.ok() ? spec->DebugString() : ErrorOf(spec), expected) << text;
  }
}

TEST_F(JobFile, ReadsJsonsEscapes) {
  const std::string json = R"({"name": "\u00e9\ud83d\ude42 \\ud83d", "model": "m", "output": "o",
      "data": {"train": {"inputs": "x", "labels": "y"}}, "global_batch": 1, "steps": 1})";
  EXPECT_EQ(Load(json).value().name(), "é🙂 \\ud83d");
}

TEST_F(JobFile, NamesTheLineTheKeyAndTheFix) {
  const std::string job = kJob;
  const std::pair<std::string, std::string> cases[] = {
      {Edited("global_batch", "global_bach"),
       R"(job.yaml:5: unknown key "global_bach". Did you mean "global_batch"?)"},
      {Edited("global_batch", "batch_size"), R"(Did you mean "global_batch"?)"},
      {Edited("labels", "lables"),
       R"(job.yaml:3: unknown key "lables" in data.train. Did you mean "labels"?)"},
      {job + "lr: 0.1\n", R"(job.yaml:8: unknown key "lr". Did you mean "optimizer.lr"?)"},
      {Edited("256", "many"),
       R"(job.yaml:5: global_batch must be a whole number, such as 256, not "many".)"},
      {Edited("256", "2.5"), "global_batch must be a whole number"},
      {Edited("256", "1.000"), "global_batch must be a whole number"},
      {Edited("256", "[256]"), "not a list"},
      {Edited("256", "0"), "job.yaml:5: global_batch is 0. Use a number from 1 to"},
      {Edited("256", ""), "job.yaml:5: global_batch has no value"},
      {Edited("1e-3", "nan"), "job.yaml:4: optimizer.lr is nan"},
      {Edited("1e-3", "0,05"), R"(unknown key "05" in optimizer)"},
      {Edited("sgd", "sdg"), R"(job.yaml:4: optimizer.type cannot be "sdg")"},
      {Edited("{type: sgd, lr: 1e-3}", "sgd"),
       "optimizer must be a group of keys, such as {type: ...}"},
      {Edited("inputs: ../x, ", ""), "job.yaml:3: data.train.inputs is missing"},
      {Edited("epochs: 10\n", ""), "job.yaml: epochs is missing. Give either epochs or steps."},
      {job + "steps: 5\n", "job.yaml:8: both epochs and steps are given"},
      {job + "Epochs: 5\n", "job.yaml:8: epochs was already given at"},
      {job + "shuffle: maybe\n", "shuffle must be true or false"},
      {job + "seed: -1\n", "seed must be a whole number, 0 or more"},
      {job + "workers: {min: 3, max: 2}\n", "workers.max is 2. Use a number from 3"},
      {job + "name: \"a\\e[2J\"\n", R"(name must be one line)"},
      {job + "---\n" + job, "a second document"},
      {Edited("  train", "\ttrain"), "job.yaml:3"},
      {Edited("1e-3}", "1e-3"), "not valid YAML"},
      {std::string(100'000, '['), "not valid YAML"},
      {std::string(2'000'000, '#'), "larger than the limit"},
      {"```yaml\n" + job + "```", "Markdown fence"},
      {Edited("model: ", "model:\xc2\xa0"), "non-breaking spaces"},
      {"", "is not a job file"},
  };
  for (const auto& [text, message] : cases) EXPECT_THAT(ErrorOf(Load(text)), HasSubstr(message));
}

TEST_F(JobFile, OverridesReplaceKeys) {
  const v1::JobSpec spec = Load(kJob, {"optimizer.lr=0.1", "steps=20", "workers=3", "name=a: b",
                                       "data.normalize.mean=[1, 2]", "output=here"})
                               .value();
  EXPECT_EQ(spec.optimizer().lr(), 0.1);
  EXPECT_EQ(spec.steps(), 20);
  EXPECT_FALSE(spec.has_epochs());
  EXPECT_EQ(spec.workers().min(), 3);
  EXPECT_EQ(spec.name(), "a: b");
  EXPECT_THAT(spec.data().normalize().mean(), ElementsAre(1, 2));
  EXPECT_EQ(spec.output(), std::filesystem::current_path() / "here");
  EXPECT_FALSE(Load(std::string(kJob) + "micro_batch: 8", {"micro_batch="})->has_micro_batch());
}

TEST_F(JobFile, AnOverridesErrorNamesTheOverride) {
  EXPECT_THAT(
      ErrorOf(Load(kJob, {"optimiser.lr=1"})),
      HasSubstr(R"(--set optimiser.lr=1: unknown key "optimiser". Did you mean "optimizer"?)"));
  EXPECT_THAT(ErrorOf(Load(kJob, {"epochs=-1"})), HasSubstr("--set epochs=-1: epochs is -1"));
  EXPECT_THAT(ErrorOf(Load(kJob, {"epochs"})), HasSubstr("key=value"));
  EXPECT_THAT(ErrorOf(Load(kJob, {"epochs.x=1"})), HasSubstr("epochs holds no keys"));
}

}  // namespace
}  // namespace ddp
