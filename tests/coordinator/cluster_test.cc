#include "coordinator/cluster.h"

#include "tests/support/helpers.h"

namespace ddp {
namespace {

class ClusterTest : public ::testing::Test {
 protected:
  static v1::WorkerMessage Hello(const std::string& name, const std::string& host) {
    v1::WorkerMessage message;
    v1::Hello& hello = *message.mutable_hello();
    hello.set_name(name);
    hello.set_host(host);
    hello.set_host_id(host);
    hello.set_address("192.0.2.1");
    hello.mutable_device()->set_kind("cpu");
    hello.mutable_device()->set_fingerprint("usual");
    return message;
  }

  ConnectionId Attach(const v1::WorkerMessage& hello) {
    cluster_.OnMessage(++last_connection_, hello, turn_);
    return last_connection_;
  }

  ConnectionId Attach(const std::string& name, const std::string& host = "h") {
    return Attach(Hello(name, host));
  }

  static v1::JobSpec Spec(int least, int most) {
    v1::JobSpec spec;
    spec.set_model("/m");
    spec.set_output("/o");
    spec.mutable_data()->mutable_train()->set_inputs("/x");
    spec.mutable_data()->mutable_train()->set_labels("/y");
    spec.set_global_batch(8);
    spec.set_steps(1);
    spec.mutable_workers()->set_min(least);
    spec.mutable_workers()->set_max(most);
    return spec;
  }

  std::string Submit(const v1::JobSpec& spec) { return cluster_.Submit(spec, turn_).value().id(); }
  std::string Submit(int workers) { return Submit(Spec(workers, workers)); }
  v1::Job Job(const std::string& id) const { return cluster_.Find(id).value()->job(); }

  void Exit(ConnectionId connection, const std::string& id, v1::TrainerExit::Cause cause,
            int64_t generation = 1) {
    v1::WorkerMessage message;
    message.mutable_report()->set_job_id(id);
    message.mutable_report()->set_generation(generation);
    v1::TrainerExit& exit = *message.mutable_report()->mutable_event()->mutable_exit();
    exit.set_cause(cause);
    exit.set_error(v1::TrainerExit::Cause_Name(cause));
    if (cause == v1::TrainerExit::finished) exit.mutable_result()->set_state(v1::Job::succeeded);
    cluster_.OnMessage(connection, message, turn_);
  }

  void Pass(Seconds seconds, const std::vector<ConnectionId>& beating) {
    for (const Seconds end = turn_.now + seconds; turn_.now < end;) {
      turn_.now += 0.5;
      for (const ConnectionId connection : beating) cluster_.OnMessage(connection, {}, turn_);
      cluster_.OnTick(turn_);
    }
  }

  Cluster cluster_{10};
  Turn turn_;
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
  Exit(a, first, v1::TrainerExit::finished);
  EXPECT_EQ(Job(first).state(), v1::Job::succeeded);
  EXPECT_EQ(Job(second).members_size(), 2);
}

TEST_F(ClusterTest, AJobTooLargeForTheClusterHoldsUpNobody) {
  Attach("a");
  const std::string large = Submit(5);
  EXPECT_EQ(Job(Submit(1)).state(), v1::Job::starting);
  EXPECT_EQ(cluster_.Cancel(large, turn_).value().state(), v1::Job::cancelled);
}

TEST_F(ClusterTest, KeepsAHostsRanksAdjacent) {
  for (const char* name : {"a1", "b1", "a2", "c1", "b2", "b3"})
    Attach(name, std::string(1, name[0]));
  turn_.effects = {};
  const v1::Job job = Job(Submit(Spec(2, 5)));
  std::vector<std::string> ranks;
  for (const Effects::Send& send : turn_.effects.sends) {
    const v1::Assignment& assignment = send.message.command().start();
    ranks.push_back(absl::StrCat(job.members(assignment.rank()).worker(), " ",
                                 assignment.host_first_rank(), "+", assignment.host_size()));
  }
  EXPECT_THAT(ranks, ElementsAre("b1 0+3", "b2 0+3", "b3 0+3", "a1 3+2", "a2 3+2"));
}

TEST_F(ClusterTest, MixesFingerprintsOnlyWhenAllowed) {
  Attach("a");
  v1::WorkerMessage other = Hello("b", "h");
  other.mutable_hello()->mutable_device()->set_fingerprint("unusual");
  Attach(other);
  EXPECT_THAT(Job(Submit(2)).waiting_for(), HasSubstr("one fingerprint"));
  v1::JobSpec spec = Spec(2, 2);
  spec.set_mix_fingerprints(true);
  const v1::Job mixed = Job(Submit(spec));
  EXPECT_EQ(mixed.state(), v1::Job::starting);
  EXPECT_FALSE(mixed.exact());
}

TEST_F(ClusterTest, ReportsTheCauseEvenIfTheSymptomComesFirst) {
  const ConnectionId a = Attach("a");
  const ConnectionId b = Attach("b");
  const std::string id = Submit(2);
  Exit(a, id, v1::TrainerExit::peer_lost);
  EXPECT_EQ(Job(id).state(), v1::Job::stopping);
  cluster_.OnDisconnect(b, turn_);
  EXPECT_EQ(Job(id).state(), v1::Job::failed);
  EXPECT_EQ(Job(id).error(), "worker b (rank 1 on h) failed: its connection closed");
}

TEST_F(ClusterTest, DropsASilentWorkerButNotForItsOwnSuspension) {
  const ConnectionId a = Attach("a");
  const ConnectionId b = Attach("b");
  turn_.now += 3600;
  cluster_.OnTick(turn_);
  Pass(10, {a});
  EXPECT_TRUE(turn_.effects.closes.empty());
  Pass(0.5, {a});
  ASSERT_EQ(turn_.effects.closes.size(), 1);
  EXPECT_EQ(turn_.effects.closes[0].connection, b);
  EXPECT_EQ(cluster_.Status().workers(1).state(), v1::Worker::lost);
}

TEST_F(ClusterTest, IgnoresReportsForAnotherJobOrGeneration) {
  const ConnectionId a = Attach("a");
  const std::string id = Submit(1);
  Exit(a, "other", v1::TrainerExit::crashed);
  Exit(a, id, v1::TrainerExit::crashed, 0);
  EXPECT_EQ(Job(id).state(), v1::Job::starting);
}

TEST_F(ClusterTest, RefusesANamesakeButLetsAWorkerReconnect) {
  const ConnectionId first = Attach("a");
  v1::WorkerMessage namesake = Hello("a", "h");
  namesake.mutable_hello()->set_incarnation(7);
  const ConnectionId refused = Attach(namesake);
  Attach("a");
  ASSERT_EQ(turn_.effects.closes.size(), 2);
  EXPECT_EQ(turn_.effects.closes[0].connection, refused);
  EXPECT_TRUE(absl::IsAlreadyExists(turn_.effects.closes[0].reason));
  EXPECT_EQ(turn_.effects.closes[1].connection, first);
  EXPECT_EQ(cluster_.Status().workers_size(), 1);
}

TEST_F(ClusterTest, ExplainsALoopbackAddressInAJobAcrossHosts) {
  v1::WorkerMessage local = Hello("a", "here");
  local.mutable_hello()->set_address("127.0.0.1");
  Attach(local);
  Attach("b", "there");
  EXPECT_THAT(Job(Submit(2)).error(),
              AllOf(HasSubstr("worker a advertises 127.0.0.1"), HasSubstr("--advertise")));
}

TEST_F(ClusterTest, RefusesWhatCannotRun) {
  EXPECT_THAT(ErrorOf(cluster_.Submit({}, turn_)), HasSubstr("model is missing"));
  v1::JobSpec spec = Spec(1, 1);
  spec.set_device("cuda");
  EXPECT_THAT(ErrorOf(cluster_.Submit(spec, turn_)), HasSubstr("no worker has a GPU"));
  EXPECT_THAT(ErrorOf(cluster_.Cancel("7", turn_)), HasSubstr("no job \"7\""));
}

}  // namespace
}  // namespace ddp
