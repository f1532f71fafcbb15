#include "coordinator/rpc/worker_gateway.h"

#include <deque>

#include <grpcpp/server_builder.h>

#include "common/rpc/rpc.h"
#include "coordinator/rpc/transfers.h"

namespace ddp::coordinator {
namespace {

constexpr auto kTick = std::chrono::milliseconds(100);

}  // namespace

// Transfers block, so they run on gRPC's own threads.
class WorkerGateway::Service
    : public v1::WorkerService::WithAsyncMethod_Attach<v1::WorkerService::Service> {
 public:
  explicit Service(Backend& backend) : backend_(backend) {}

  grpc::Status FetchModel(grpc::ServerContext* context, const v1::FetchModelRequest* request,
                          ChunkWriter* writer) override {
    return ToGrpc(SendModel(backend_, *context, request->upload_id(), *writer));
  }

  grpc::Status StoreResults(grpc::ServerContext* context,
                            grpc::ServerReader<v1::ResultChunk>* reader,
                            v1::ParcelReceipt* receipt) override {
    return ToGrpc(ReceiveResults(backend_, *context, *reader, *receipt));
  }

 private:
  Backend& backend_;
};

// A completion queue's tag.
struct WorkerGateway::Operation {
  enum Kind { kAccept, kRead, kWrite };
  Stream* stream;
  Kind kind;
};

// gRPC allows one read and one write at a time. A stream is freed when it has neither.
struct WorkerGateway::Stream {
  ConnectionId id = 0;
  grpc::ServerContext context;
  Caller caller;
  grpc::ServerAsyncReaderWriter<v1::CoordinatorMessage, v1::WorkerMessage> wire{&context};
  Operation accept = {this, Operation::kAccept};
  Operation read = {this, Operation::kRead};
  Operation write = {this, Operation::kWrite};
  v1::WorkerMessage incoming;
  std::deque<v1::CoordinatorMessage> outgoing;
  std::optional<grpc::Status> ending;
  bool reading = false;
  bool writing = false;
  bool finished = false;
};

WorkerGateway::WorkerGateway(Backend& backend, grpc::ServerBuilder& builder)
    : cluster_host_(backend.cluster_host),
      authorizer_(backend.authorizer),
      service_(std::make_unique<Service>(backend)),
      queue_(builder.AddCompletionQueue()) {
  builder.RegisterService(service_.get());
  cluster_host_.SetDelivery([this](Effects& effects) { Deliver(effects); });
}

WorkerGateway::~WorkerGateway() { Stop(); }

void WorkerGateway::Stop() {
  {
    const std::lock_guard lock(mutex_);
    if (closing_) return;
    closing_ = true;
    queue_->Shutdown();
  }
  thread_.joinable() ? thread_.join() : Loop();
}

void WorkerGateway::Start() {
  const std::lock_guard lock(mutex_);
  Accept();
  thread_ = std::thread([this] { Loop(); });
}

void WorkerGateway::Loop() {
  for (auto next_tick = std::chrono::steady_clock::now();;) {
    const auto now = std::chrono::steady_clock::now();
    if (now >= next_tick) {
      cluster_host_.Apply([](Cluster& cluster, EventContext& context) { cluster.OnTick(context); });
      next_tick = now + kTick;
    }
    void* tag = nullptr;
    bool ok = false;
    const auto outcome = queue_->AsyncNext(&tag, &ok, std::chrono::system_clock::now() + kTick);
    if (outcome == grpc::CompletionQueue::SHUTDOWN) return;
    if (outcome == grpc::CompletionQueue::GOT_EVENT) Complete(*static_cast<Operation*>(tag), ok);
  }
}

void WorkerGateway::Complete(const Operation& operation, bool ok) {
  Stream& stream = *operation.stream;
  if (operation.kind == Operation::kAccept && ok)
    stream.caller = CallerOf(authorizer_, stream.context).value_or(Caller());
  if (operation.kind == Operation::kRead) {
    const absl::Status welcome = authorizer_.Confirm(stream.caller);
    cluster_host_.Apply([&](Cluster& cluster, EventContext& context) {
      if (!welcome.ok()) context.effects.closes.push_back({stream.id, welcome});
      if (!ok || !welcome.ok()) return cluster.OnDisconnect(stream.id, context);
      if (!stream.ending) cluster.OnMessage(stream.id, stream.incoming, context);
    });
  }
  const std::lock_guard lock(mutex_);
  if (closing_) return;
  if (operation.kind == Operation::kWrite) {
    stream.writing = false;
  } else if ((stream.reading = ok)) {
    stream.wire.Read(&stream.incoming, &stream.read);
  }
  if (operation.kind == Operation::kAccept) {
    if (!ok) return;  // The server is shutting down.
    stream.writing = true;
    stream.wire.SendInitialMetadata(&stream.write);
    Accept();
  }
  if (!stream.reading && !stream.ending) stream.ending = grpc::Status::OK;
  Pump(stream);
  if (stream.finished && !stream.reading && !stream.writing) streams_.erase(stream.id);
}

void WorkerGateway::Deliver(Effects& effects) {
  const std::lock_guard lock(mutex_);
  if (closing_) return;
  for (Effects::Send& send : effects.sends) {
    if (const auto found = streams_.find(send.connection); found != streams_.end()) {
      found->second->outgoing.push_back(std::move(send.message));
      Pump(*found->second);
    }
  }
  for (const Effects::Close& close : effects.closes) {
    if (const auto found = streams_.find(close.connection); found != streams_.end()) {
      found->second->ending = ToGrpc(close.reason);
      Pump(*found->second);
    }
  }
}

void WorkerGateway::Accept() {
  Stream& stream = *(streams_[++last_connection_] = std::make_unique<Stream>());
  stream.id = last_connection_;
  service_->RequestAttach(&stream.context, &stream.wire, queue_.get(), queue_.get(),
                          &stream.accept);
}

void WorkerGateway::Pump(Stream& stream) {
  if (stream.writing || stream.finished) return;
  if (stream.ending) {
    stream.writing = stream.finished = true;
    stream.wire.Finish(*stream.ending, &stream.write);
  } else if (!stream.outgoing.empty()) {
    stream.writing = true;
    stream.wire.Write(stream.outgoing.front(), &stream.write);  // Serialises before it returns.
    stream.outgoing.pop_front();
  }
}

}  // namespace ddp::coordinator
