#include "coordinator/core/cluster.h"

#include "tests/support/helpers.h"
#include "tests/support/messages.h"

namespace ddp::coordinator {
namespace {

// Its workers load and stop at once.
class ClusterTest : public ::testing::Test {
 protected:
  void Answer() {
    for (; answered_ < context_.effects.sends.size(); ++answered_) {
      const auto [connection, message] = context_.effects.sends[answered_];
      if (message.command().has_stop())
        cluster_.OnMessage(
            connection, ReportOf(tickets_[connection], ExitOf(v1::TrainerExit::stopped)), context_);
      if (!message.command().has_prepare()) continue;
      v1::TrainerEvent ready;
      ready.set_ready("files");
      cluster_.OnMessage(
          connection, ReportOf(tickets_[connection] = message.command().prepare().ticket(), ready),
          context_);
    }
  }

  void Say(ConnectionId connection, const v1::TrainerEvent& event) {
    cluster_.OnMessage(connection, ReportOf(tickets_[connection], event), context_);
    Answer();
  }

  ConnectionId Attach(const v1::WorkerMessage& hello) {
    context_.now += 0.1;
    cluster_.OnMessage(++last_connection_, hello, context_);
    Answer();
    return last_connection_;
  }

  ConnectionId Attach(const std::string& name, const std::string& host = "h") {
    return Attach(HelloOf(name, host));
  }

  std::string Submit(const v1::SubmitJobRequest& request) {
    std::string id = cluster_.Submit(request, context_).value().id();
    Answer();
    return id;
  }
  std::string Submit(int workers) { return Submit(RequestOf(workers, workers)); }
  v1::Job Job(const std::string& id) const { return cluster_.Find(id).value()->job(); }

  void Pass(Seconds seconds, const std::vector<ConnectionId>& beating) {
    for (const Seconds end = context_.now + seconds; context_.now < end;) {
      context_.now += 0.5;
      for (const ConnectionId connection : beating) cluster_.OnMessage(connection, {}, context_);
      cluster_.OnTick(context_);
      Answer();
    }
  }

  Cluster cluster_{10, {}, 0};
  EventContext context_;
  size_t answered_ = 0;
  std::map<ConnectionId, int64_t> tickets_;
  ConnectionId last_connection_ = 0;
};

TEST_F(ClusterTest, StartsAJobOnlyWhenAllItsWorkersAreFree) {
  const std::string first = Submit(1);
  EXPECT_EQ(Job(first).waiting_for(), "1 worker; the cluster has 0");
  const ConnectionId a = Attach("a");
  Attach("b");
  const std::string second = Submit(2);
  const std::string third = Submit(1);
  EXPECT_EQ(Job(first).state(), v1::Job::starting);
  EXPECT_EQ(Job(second).state(), v1::Job::queued);
  EXPECT_EQ(Job(third).state(), v1::Job::queued) << "it would starve the larger job";
  Say(a, ExitOf(v1::TrainerExit::finished));
  EXPECT_EQ(Job(first).state(), v1::Job::succeeded);
  EXPECT_EQ(Job(second).members_size(), 2);
}

TEST_F(ClusterTest, KeepsOlderWorkersApartAndFromShippedScripts) {
  v1::WorkerMessage hello = HelloOf("old", "h");
  hello.mutable_hello()->set_protocol(kOldestWorkerProtocol);
  hello.mutable_hello()->set_allows_commands(true);
  Attach(hello);
  v1::SubmitJobRequest script;
  script.mutable_spec()->add_command("true");
  script.mutable_spec()->set_workdir("/w");
  script.mutable_spec()->set_ship(true);
  script.mutable_folder();
  const std::string shipped = Submit(script);
  const std::string model = Submit(RequestOf(1, 2));
  EXPECT_EQ(Job(shipped).state(), v1::Job::queued);

  hello.mutable_hello()->set_name("new");
  hello.mutable_hello()->set_protocol(kWorkerProtocol);
  Attach(hello);
  Attach("another new one");
  ASSERT_EQ(Job(model).members_size(), 1);
  EXPECT_EQ(Job(model).members(0).worker(), "old");
  EXPECT_EQ(Job(shipped).members(0).worker(), "new");
}

TEST_F(ClusterTest, SaysWhichSideToUpgrade) {
  for (const auto& [protocol, side] :
       {std::pair(kOldestWorkerProtocol - 1, "worker"), {kWorkerProtocol + 1, "coordinator"}}) {
    v1::WorkerMessage hello = HelloOf("a", "h");
    hello.mutable_hello()->set_protocol(protocol);
    Attach(hello);
    EXPECT_THAT(context_.effects.closes.back().reason.ToString(),
                testing::HasSubstr(absl::StrCat("Upgrade the ", side)));
  }
  v1::SubmitJobRequest request = RequestOf(1, 1);
  ASSERT_TRUE(request.mutable_spec()->MergeFromString("\xf8\x7f\x01"));  // Field 2047.
  EXPECT_THAT(cluster_.Submit(request, context_).status().ToString(),
              testing::HasSubstr("Upgrade the coordinator"));
}

TEST_F(ClusterTest, AJobTooLargeForTheClusterHoldsUpNobody) {
  Attach("a");
  const std::string large = Submit(5);
  EXPECT_EQ(Job(Submit(1)).state(), v1::Job::starting);
  EXPECT_EQ(cluster_.Cancel(large, context_).value().state(), v1::Job::cancelled);
}

TEST_F(ClusterTest, AnElasticJobShrinksForAnUrgentOneAndGrowsBack) {
  for (const char* name : {"a", "b", "c", "d"}) Attach(name);
  const std::string elastic = Submit(RequestOf(2, 4));
  const std::string patient = Submit(1);
  EXPECT_EQ(Job(elastic).members_size(), 4);
  cluster_.Cancel(patient, context_).IgnoreError();
  v1::SubmitJobRequest request = RequestOf(2, 2);
  request.mutable_spec()->set_priority(1);
  const std::string urgent = Submit(request);
  EXPECT_EQ(Job(urgent).members_size(), 2);
  EXPECT_EQ(Job(Submit(request)).state(), v1::Job::queued) << "no job goes below its minimum";
  EXPECT_EQ(Job(elastic).members_size(), 2);
  for (const char* id : {"4", "3"}) cluster_.Cancel(id, context_).IgnoreError();
  Answer();
  EXPECT_EQ(Job(elastic).members_size(), 4);
}

TEST_F(ClusterTest, OwnersTakeTurnsAndShareElasticWorkersEvenly) {
  const auto submit = [&](const char* owner, int most) {
    const std::string id = cluster_.Submit(RequestOf(1, most), context_, {owner}).value().id();
    Pass(0.5, {});
    return id;
  };
  const ConnectionId a = Attach("a");
  for (int job = 0; job < 3; ++job) submit("ann", 1);
  const std::string bobs = submit("bob", 1);
  Say(a, ExitOf(v1::TrainerExit::finished));
  EXPECT_EQ(Job(bobs).members_size(), 1);
  for (const char* id : {"2", "3", "4"}) cluster_.Cancel(id, context_).IgnoreError();

  for (const char* name : {"b", "c", "d", "e", "f"}) Attach(name);
  const std::string first = submit("ann", 6);
  EXPECT_EQ(Job(first).members_size(), 6);
  const std::string second = submit("bob", 6);
  EXPECT_THAT((std::array{Job(first).members_size(), Job(second).members_size()}),
              ElementsAre(3, 3));
  const std::string third = submit("cy", 6);
  for (const std::string& id : {first, second, third}) EXPECT_EQ(Job(id).members_size(), 2);
}

class StallTest : public ClusterTest {
 protected:
  // Rank 1 then stays at a place of that kind, and rank 0 waits. Returns whether one was killed.
  bool Hang(Seconds seconds, bool may_take_long) {
    const size_t sent = context_.effects.sends.size();
    for (const Seconds end = context_.now + seconds; context_.now < end;) {
      Pass(0.5, {a_, b_});
      for (const ConnectionId connection : {a_, b_}) {
        v1::TrainerEvent event;
        v1::Stack& stack = *event.mutable_stacks()->add_stacks();
        stack.set_place("its place");
        stack.set_waits(connection == a_);
        stack.set_may_take_long(may_take_long);
        Say(connection, event);
      }
    }
    return std::any_of(
        context_.effects.sends.begin() + static_cast<int64_t>(sent), context_.effects.sends.end(),
        [](const Effects::Send& send) { return send.message.command().stop().kill(); });
  }

  void Step(double seconds) {
    v1::TrainerEvent event;
    event.set_generation(Job(id_).generation());
    event.mutable_plan()->set_global_batch(8);
    Say(a_, event);
    event.mutable_progress()->set_samples_per_second(8 / seconds);
    Say(a_, event);
  }

  const ConnectionId a_ = Attach("a");
  const ConnectionId b_ = Attach("b");
  const std::string id_ = Submit(2);
};

TEST_F(StallTest, TheUsualLimitFollowsTheJobsOwnSteps) {
  Step(10);
  EXPECT_FALSE(Hang(195, false));
  EXPECT_EQ(Job(id_).stall(), "");
  EXPECT_TRUE(Hang(10, false));
}

TEST_F(StallTest, ASlowDiskIsNamedButRestartsNothing) {
  Step(0.1);
  EXPECT_FALSE(Hang(3600, true));
  EXPECT_THAT(Job(id_).stall(), HasSubstr("rank 1 (worker b on h) is at its place"));
  Step(0.1);
  EXPECT_EQ(Job(id_).stall(), "");
}

TEST_F(ClusterTest, KeepsAHostsRanksAdjacent) {
  for (const char* name : {"a1", "b1", "a2", "c1", "b2", "b3"})
    Attach(name, std::string(1, name[0]));
  const v1::Job job = Job(Submit(RequestOf(2, 5)));
  std::vector<std::string> ranks;
  for (const Effects::Send& send : context_.effects.sends) {
    const v1::Assignment& info = send.message.command().assignment();
    if (info.world_size() == 0) continue;
    ranks.push_back(absl::StrCat(job.members(info.rank()).worker(), " ", info.host_first_rank(),
                                 "+", info.host_size()));
  }
  EXPECT_THAT(ranks, ElementsAre("b1 0+3", "b2 0+3", "b3 0+3", "a1 3+2", "a2 3+2"));
}

TEST_F(ClusterTest, MixesFingerprintsOnlyWhenAllowed) {
  Attach("a");
  v1::WorkerMessage other = HelloOf("b", "h");
  other.mutable_hello()->mutable_device()->set_fingerprint("unusual");
  Attach(other);
  EXPECT_THAT(Job(Submit(2)).waiting_for(), HasSubstr("one fingerprint"));
  v1::SubmitJobRequest request = RequestOf(2, 2);
  request.mutable_spec()->set_mix_fingerprints(true);
  const v1::Job mixed = Job(Submit(request));
  EXPECT_EQ(mixed.members_size(), 2);
  EXPECT_FALSE(mixed.exact());
}

class ScriptPlacementTest : public ClusterTest {
 protected:
  ConnectionId AttachWith(const std::string& name, const std::string& engine,
                          const std::string& pytorch) {
    v1::WorkerMessage hello = HelloOf(name, "h");
    hello.mutable_hello()->set_allows_commands(true);
    v1::Device& device = *hello.mutable_hello()->mutable_device();
    device.set_fingerprint(engine);
    device.set_model("one processor");
    device.set_pytorch(pytorch);
    return Attach(hello);
  }

  std::string Run(const std::string& python, int least, int most) {
    v1::SubmitJobRequest request;
    v1::JobSpec& spec = *request.mutable_spec();
    spec.add_command(python);
    spec.set_workdir("/w");
    spec.mutable_workers()->set_min(least);
    spec.mutable_workers()->set_max(most);
    return Submit(request);
  }

  std::string WorkersOf(const std::string& id) const {
    const v1::Job job = Job(id);
    std::string names;
    for (const v1::Member& member : job.members()) names += member.worker();
    return names;
  }
};

TEST_F(ScriptPlacementTest, GoesByPyTorchAndNotByTheEngine) {
  AttachWith("a", "one build", "2.11");
  const ConnectionId b = AttachWith("b", "one build", "2.16");
  AttachWith("c", "another build", "2.16");
  const std::string id = Run("python3", 2, 2);
  EXPECT_EQ(WorkersOf(id), "bc");
  v1::TrainerEvent attached;
  attached.set_attached(true);
  Say(b, attached);
  EXPECT_TRUE(Job(id).exact());
}

TEST_F(ScriptPlacementTest, OnlyAnExactScriptKeepsOutAnotherPyTorch) {
  const ConnectionId a = AttachWith("a", "one build", "2.16");
  AttachWith("b", "one build", "2.16");
  AttachWith("c", "one build", "2.11");
  const std::string id = Run("python3", 2, 4);
  EXPECT_EQ(WorkersOf(id), "abc");
  v1::TrainerEvent attached;
  attached.set_attached(true);
  Say(a, attached);
  AttachWith("d", "one build", "2.11");
  EXPECT_EQ(WorkersOf(id), "ab");
}

TEST_F(ScriptPlacementTest, SurvivorsDoNotWaitForADyingScript) {
  AttachWith("a", "one build", "2.16");
  const ConnectionId b = AttachWith("b", "one build", "2.16");
  const std::string id = Run("python3", 1, 2);
  v1::TrainerEvent event;
  event.set_attached(true);
  Say(b, event);
  event.set_dying(true);
  Say(b, event);
  EXPECT_EQ(WorkersOf(id), "a");
  Say(b, ExitOf(v1::TrainerExit::crashed));
  EXPECT_EQ(WorkersOf(id), "ab");
  EXPECT_EQ(Job(id).generation(), 3);
}

TEST_F(ScriptPlacementTest, AJobsOwnPythonMakesTheWorkersIrrelevant) {
  AttachWith("a", "one build", "2.11");
  AttachWith("b", "another build", "2.16");
  EXPECT_EQ(WorkersOf(Run("python3", 2, 2)), "");
  EXPECT_EQ(WorkersOf(Run("/opt/python", 2, 2)), "ab");
}

TEST_F(ClusterTest, GivesUpAfterBoundedRetriesAndShowsTheFirstCause) {
  const ConnectionId a = Attach("a");
  const ConnectionId b = Attach("b");
  const std::string id = Submit(2);
  for (int attempt = 0; attempt < 4; ++attempt) {
    EXPECT_EQ(Job(id).generation(), attempt + 1);
    v1::TrainerEvent stalled;
    stalled.set_generation(attempt + 1);
    stalled.set_stalled("lost a peer");
    Say(a, stalled);
    v1::TrainerEvent crash = ExitOf(v1::TrainerExit::crashed);
    crash.mutable_exit()->set_error(absl::StrCat("fault ", attempt));
    Say(b, crash);
  }
  EXPECT_EQ(Job(id).state(), v1::Job::failed);
  EXPECT_EQ(Job(id).error(), "worker b (rank 1 on h) failed: fault 0");
}

TEST_F(ClusterTest, DropsASilentWorkerButNotForItsOwnSuspension) {
  const ConnectionId a = Attach("a");
  const ConnectionId b = Attach("b");
  context_.now = 3600;
  cluster_.OnTick(context_);
  Pass(10, {a});
  EXPECT_TRUE(context_.effects.closes.empty());
  Pass(0.5, {a});
  ASSERT_EQ(context_.effects.closes.size(), 1);
  EXPECT_EQ(context_.effects.closes[0].connection, b);
  EXPECT_EQ(cluster_.Status().workers(1).state(), v1::Worker::lost);
}

TEST_F(ClusterTest, IgnoresReportsOfAnotherTrainerOrGeneration) {
  const ConnectionId a = Attach("a");
  const std::string id = Submit(1);
  cluster_.OnMessage(a, ReportOf(tickets_[a] - 1, ExitOf(v1::TrainerExit::finished)), context_);
  v1::TrainerEvent stale;
  stale.mutable_progress()->set_step(5);
  Say(a, stale);
  EXPECT_EQ(Job(id).state(), v1::Job::starting);
  EXPECT_FALSE(Job(id).has_progress());
}

TEST_F(ClusterTest, RefusesANamesakeButLetsAWorkerReconnect) {
  const ConnectionId first = Attach("a");
  v1::WorkerMessage namesake = HelloOf("a", "h");
  namesake.mutable_hello()->set_incarnation(7);
  const ConnectionId refused = Attach(namesake);
  Attach("a");
  ASSERT_EQ(context_.effects.closes.size(), 2);
  EXPECT_EQ(context_.effects.closes[0].connection, refused);
  EXPECT_TRUE(absl::IsAlreadyExists(context_.effects.closes[0].reason));
  EXPECT_EQ(context_.effects.closes[1].connection, first);
  EXPECT_EQ(cluster_.Status().workers_size(), 1);
}

TEST_F(ClusterTest, ExplainsALoopbackAddressInAJobAcrossHosts) {
  v1::WorkerMessage local = HelloOf("a", "here");
  local.mutable_hello()->set_address("127.0.0.1");
  Attach(local);
  Attach("b", "there");
  EXPECT_THAT(Job(Submit(2)).error(),
              AllOf(HasSubstr("worker a advertises 127.0.0.1"), HasSubstr("--advertise")));
}

TEST_F(ClusterTest, RefusesWhatCannotRun) {
  EXPECT_THAT(ErrorOf(cluster_.Submit({}, context_)), HasSubstr("model is missing"));
  v1::SubmitJobRequest request = RequestOf(1, 1);
  request.mutable_spec()->set_device("cuda");
  EXPECT_THAT(ErrorOf(cluster_.Submit(request, context_)), HasSubstr("no worker has a GPU"));
  EXPECT_THAT(ErrorOf(cluster_.Cancel("7", context_)), HasSubstr("no job \"7\""));
}

// Instances "a1" and "a2" are parts of GPU "a".
class MigTest : public ClusterTest {
 protected:
  static v1::WorkerMessage Instance(const std::string& name, const std::string& host = "h") {
    v1::WorkerMessage hello = HelloOf(name, host);
    v1::Device& device = *hello.mutable_hello()->mutable_device();
    device.set_kind("cuda");
    device.set_fingerprint("an instance");
    device.set_uuid("MIG-" + name);
    device.set_parent_uuid("GPU-" + name.substr(0, 1));
    return hello;
  }

  std::vector<std::string> WorkersOf(const std::string& id) const {
    const v1::Job job = Job(id);
    std::vector<std::string> names;
    for (const v1::Member& member : job.members()) names.push_back(member.worker());
    std::sort(names.begin(), names.end());
    return names;
  }
};

TEST_F(MigTest, AJobWaitsForAnotherGpuAndSaysWhy) {
  for (const char* name : {"a1", "a2"}) Attach(Instance(name));
  const std::string id = Submit(2);
  EXPECT_EQ(Job(id).state(), v1::Job::queued);
  EXPECT_THAT(
      Job(id).waiting_for(),
      HasSubstr("2 workers; the cluster has 1, counting the MIG instances of one GPU once"));
  Attach(Instance("b1"));
  EXPECT_THAT(WorkersOf(id), ElementsAre("a1", "b1"));
}

TEST_F(MigTest, JobsShareGpusButNoneGrowsWithinOne) {
  for (const char* name : {"a1", "a2", "b1"}) Attach(Instance(name));
  const std::string elastic = Submit(RequestOf(1, 4));
  Attach(Instance("b2"));
  EXPECT_THAT(WorkersOf(elastic), ElementsAre("a1", "b1"));
  EXPECT_THAT(WorkersOf(Submit(2)), ElementsAre("a2", "b2"));
}

TEST_F(MigTest, AJobSaysWhyFreeInstancesDoNotHelp) {
  Attach(Instance("b1"));
  Submit(1);
  for (const char* name : {"a1", "a2"}) Attach(Instance(name));
  EXPECT_THAT(Job(Submit(2)).waiting_for(), HasSubstr("1 of 2 can be had now, counting the MIG"));
}

TEST_F(MigTest, ALostInstanceDoesNotRejoinBesideItsReplacement) {
  const ConnectionId lost = Attach(Instance("a1"));
  for (const char* name : {"a2", "b1"}) Attach(Instance(name));
  const std::string id = Submit(RequestOf(2, 3));
  cluster_.OnDisconnect(lost, context_);
  Answer();
  v1::WorkerMessage returning = Instance("a1");
  v1::Incumbent& trainer = *returning.mutable_hello()->mutable_incumbent();
  trainer.set_run_id(cluster_.Find(id).value()->stored().run_id());
  trainer.set_ready("files");
  Attach(returning);
  EXPECT_THAT(WorkersOf(id), ElementsAre("a2", "b1"));
}

TEST_F(MigTest, AnUrgentJobTakesOnlyAnInstanceThatItCanUse) {
  Attach(Instance("b1"));
  const std::string fixed = Submit(1);
  for (const char* name : {"c1", "b2", "a1"}) Attach(Instance(name));
  const std::string elastic = Submit(RequestOf(2, 3));
  Attach(Instance("a2"));
  v1::SubmitJobRequest request = RequestOf(2, 2);
  request.mutable_spec()->set_priority(1);
  EXPECT_THAT(WorkersOf(Submit(request)), ElementsAre("a2", "b2"));
  EXPECT_THAT(WorkersOf(elastic), ElementsAre("a1", "c1"));
  EXPECT_THAT(WorkersOf(fixed), ElementsAre("b1"));
}

TEST_F(MigTest, InstancesOfOneGpuDoNotOutnumberOtherWorkers) {
  for (const char* name : {"a1", "a2", "a3"}) Attach(Instance(name));
  for (const char* name : {"x", "y"}) Attach(name);
  EXPECT_THAT(WorkersOf(Submit(2)), ElementsAre("x", "y"));
}

TEST_F(MigTest, InstancesThatDoNotNameTheirGpuCountOnceAHost) {
  for (const char* name : {"a1", "a2", "b1"}) {
    v1::WorkerMessage hello = Instance(name, std::string(1, name[0]));
    hello.mutable_hello()->mutable_device()->clear_parent_uuid();
    Attach(hello);
  }
  EXPECT_THAT(WorkersOf(Submit(RequestOf(1, 3))), ElementsAre("a1", "b1"));
}

}  // namespace
}  // namespace ddp::coordinator
