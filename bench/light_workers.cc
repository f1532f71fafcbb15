// ddp-light-workers HOST:PORT N [PAST_JOBS]
// Attaches N workers without trainers, each on a connection of its own, and has them finish
// PAST_JOBS jobs and start one that takes them all. Prints the seconds from the first dial until
// all have their ranks in it, and then keeps their heartbeats going.

#include <sys/resource.h>

#include <deque>
#include <iostream>

#include <grpcpp/create_channel.h>

#include "client/api/coordinator_client.h"
#include "common/base/stopwatch.h"
#include "ddp/v1/worker_service.grpc.pb.h"
#include "tests/support/messages.h"

namespace ddp {
namespace {

constexpr int kLongJobSteps = 1000;
constexpr int kMaxQueued = 200;

class LightWorker {
 public:
  // A tag of the completion queue.
  using Step = std::function<void()>;

  struct Tally {
    int finished = 0;
    int placed = 0;
  };

  LightWorker(int index, const std::shared_ptr<grpc::Channel>& channel,
              grpc::CompletionQueue& queue, Tally& tally)
      : tally_(tally),
        outbox_{{}, HelloOf(absl::StrCat("w", index), absl::StrCat("h", index / 8))} {
    // The dial takes the place of a first write.
    stream_ = v1::WorkerService::NewStub(channel)->AsyncAttach(&context_, &queue, &after_write_);
    stream_->Read(&incoming_, &after_read_);
  }

  void Send(const v1::WorkerMessage& message) {
    outbox_.push_back(message);
    if (outbox_.size() == 1) stream_->Write(outbox_.front(), &after_write_);
  }

 private:
  void Obey(const v1::TrainerCommand& command) {
    if (command.has_prepare()) {
      job_ = command.prepare();
      v1::TrainerEvent ready;
      ready.set_ready("files");
      Send(ReportOf(job_.ticket(), ready));
    } else if (command.has_assignment() && job_.spec().steps() == kLongJobSteps) {
      ++tally_.placed;
    } else if (command.has_assignment()) {
      ++tally_.finished;
      Send(ReportOf(job_.ticket(), ExitOf(v1::TrainerExit::finished)));
    }
  }

  Tally& tally_;
  std::deque<v1::WorkerMessage> outbox_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::WorkerMessage, v1::CoordinatorMessage>> stream_;
  v1::CoordinatorMessage incoming_;
  v1::Prepare job_;
  Step after_write_ = [this] {
    outbox_.pop_front();
    if (!outbox_.empty()) stream_->Write(outbox_.front(), &after_write_);
  };
  Step after_read_ = [this] {
    Obey(incoming_.command());
    stream_->Read(&incoming_, &after_read_);
  };
};

absl::Status Run(const std::string& address, int count, int past_jobs) {
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  DDP_ASSIGN_OR_RETURN(const Endpoint coordinator, ParseEndpoint(address, kDefaultRpcPort));
  const CoordinatorClient client({coordinator});

  grpc::ChannelArguments own_connection;
  own_connection.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  own_connection.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::CompletionQueue queue;
  std::deque<LightWorker> workers;
  LightWorker::Tally tally;
  const Stopwatch watch;
  for (int index = 0; index < count; ++index) {
    workers.emplace_back(index,
                         grpc::CreateCustomChannel(
                             "ipv4:" + address, grpc::InsecureChannelCredentials(), own_connection),
                         queue, tally);
  }
  v1::SubmitJobRequest long_job = RequestOf(count, count);
  long_job.mutable_spec()->set_steps(kLongJobSteps);
  Stopwatch since_beat;
  for (int submitted = 0;;) {
    if (submitted < std::min(past_jobs, tally.finished + kMaxQueued) ||
        (submitted == past_jobs && tally.finished == past_jobs))
      DDP_RETURN_IF_ERROR(
          client.Submit(submitted++ < past_jobs ? RequestOf(1, 1) : long_job).status());
    void* tag = nullptr;
    bool ok = true;
    const auto deadline = std::chrono::system_clock::now() + std::chrono::milliseconds(100);
    if (queue.AsyncNext(&tag, &ok, deadline) == grpc::CompletionQueue::GOT_EVENT) {
      if (!ok) break;
      (*static_cast<LightWorker::Step*>(tag))();
    }
    if (tally.placed == count) {
      tally.placed = 0;
      std::cout << watch.Seconds() << std::endl;
    }
    if (since_beat.Seconds() < 1) continue;
    since_beat = Stopwatch();
    for (LightWorker& worker : workers) worker.Send({});
  }
  std::cerr << "a worker's stream broke\n";
  std::_Exit(1);  // The other streams are still open.
}

}  // namespace
}  // namespace ddp

int main(int argc, char** argv) {
  std::cerr
      << (argc >= 3
              ? ddp::Run(argv[1], std::stoi(argv[2]), argc > 3 ? std::stoi(argv[3]) : 0).ToString()
              : "usage: ddp-light-workers HOST:PORT N [PAST_JOBS]")
      << '\n';
  return 1;
}
