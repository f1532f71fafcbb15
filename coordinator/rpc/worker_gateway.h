#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "coordinator/rpc/backend.h"
#include "ddp/v1/worker_service.grpc.pb.h"

namespace ddp::coordinator {

// Serves every worker's stream, and the cluster's ticks, on one thread.
class WorkerGateway {
 public:
  // Adds its service to `builder`.
  WorkerGateway(Backend& backend, grpc::ServerBuilder& builder);
  // The server must have been shut down.
  ~WorkerGateway();

  // Call it once the server runs.
  void Start();
  // Call it after the server shuts down and before it is destroyed: every stream points into it.
  void Stop();

 private:
  struct Stream;
  struct Operation;
  class Service;

  void Loop();
  void Complete(const Operation& operation, bool ok);
  void Deliver(Effects& effects);
  // These need the lock.
  void Accept();
  void Pump(Stream& stream);

  ClusterHost& cluster_host_;
  const Authorizer& authorizer_;
  std::unique_ptr<Service> service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::mutex mutex_;  // Taken after the ClusterHost's, never before.
  bool closing_ = false;
  ConnectionId last_connection_ = 0;
  std::map<ConnectionId, std::unique_ptr<Stream>> streams_;
  std::thread thread_;
};

}  // namespace ddp::coordinator
