// ddp-light-workers HOST:PORT N
// Submits a job for N workers, then attaches N workers without trainers, each on a connection of
// its own. Prints the seconds from the first dial until all have their ranks.

#include <sys/resource.h>

#include <deque>
#include <iostream>

#include <grpcpp/create_channel.h>

#include "client/coordinator_client.h"
#include "common/stopwatch.h"
#include "ddp/v1/worker_service.grpc.pb.h"
#include "tests/support/messages.h"

namespace ddp {
namespace {

// It does one thing at a time: dial, say hello, and then answer each message.
struct LightWorker {
  // Returns whether it has its rank.
  bool Advance() {
    if (!std::exchange(greeted, true)) {
      stream->Write(HelloOf(absl::StrCat("w", index), absl::StrCat("h", index / 8)), this);
    } else if (incoming.command().has_prepare()) {
      v1::TrainerEvent ready;
      ready.set_ready("files");
      stream->Write(ReportOf(std::exchange(incoming, {}).command().prepare().ticket(), ready),
                    this);
    } else if (incoming.command().assignment().world_size() == 0) {
      stream->Read(&incoming, this);
    } else {
      return true;
    }
    return false;
  }

  int index = 0;
  bool greeted = false;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::WorkerMessage, v1::CoordinatorMessage>> stream;
  v1::CoordinatorMessage incoming;
};

absl::Status Run(const std::string& address, int count) {
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  DDP_ASSIGN_OR_RETURN(const Endpoint coordinator, ParseEndpoint(address, kDefaultRpcPort));
  const CoordinatorClient client(coordinator);
  DDP_RETURN_IF_ERROR(client.Submit(RequestOf(count, count)).status());

  grpc::ChannelArguments own_connection;
  own_connection.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  own_connection.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::CompletionQueue queue;
  std::deque<LightWorker> workers(count);
  const Stopwatch watch;
  for (int index = 0; index < count; ++index) {
    LightWorker& worker = workers[index];
    worker.index = index;
    const auto channel = grpc::CreateCustomChannel(
        "ipv4:" + address, grpc::InsecureChannelCredentials(), own_connection);
    worker.stream =
        v1::WorkerService::NewStub(channel)->AsyncAttach(&worker.context, &queue, &worker);
  }
  for (int placed = 0; placed < count;) {
    void* tag = nullptr;
    bool ok = false;
    if (!queue.Next(&tag, &ok) || !ok) return absl::UnavailableError("a worker's stream broke");
    if (static_cast<LightWorker*>(tag)->Advance()) ++placed;
  }
  std::cout << watch.Seconds() << std::endl;
  std::_Exit(0);
}

}  // namespace
}  // namespace ddp

int main(int argc, char** argv) {
  std::cerr << (argc == 3 ? ddp::Run(argv[1], std::stoi(argv[2])).ToString()
                          : "usage: ddp-light-workers HOST:PORT N")
            << '\n';
  return 1;
}
