#pragma once

#include <string>

#include "common/net/endpoint.h"
#include "ddp/v1/job_service.pb.h"
#include "ddp/v1/worker.pb.h"

// The least that a worker or a client can say to a coordinator.

namespace ddp {

inline v1::WorkerMessage HelloOf(const std::string& name, const std::string& host) {
  v1::WorkerMessage message;
  v1::Hello& hello = *message.mutable_hello();
  hello.set_name(name);
  hello.set_host(host);
  hello.set_protocol(kWorkerProtocol);
  hello.set_host_id(host);
  hello.set_address("192.0.2.1");
  hello.mutable_device()->set_kind("cpu");
  hello.mutable_device()->set_fingerprint("usual");
  return message;
}

inline v1::WorkerMessage ReportOf(int64_t ticket, const v1::TrainerEvent& event) {
  v1::WorkerMessage message;
  message.mutable_report()->set_ticket(ticket);
  *message.mutable_report()->mutable_event() = event;
  return message;
}

inline v1::TrainerEvent ExitOf(v1::TrainerExit::Cause cause) {
  v1::TrainerEvent event;
  event.mutable_exit()->set_cause(cause);
  if (cause == v1::TrainerExit::finished)
    event.mutable_exit()->mutable_result()->set_state(v1::Job::succeeded);
  return event;
}

inline v1::SubmitJobRequest RequestOf(int least, int most) {
  v1::SubmitJobRequest request;
  v1::JobSpec& spec = *request.mutable_spec();
  spec.set_model("/m");
  spec.set_output("/o");
  spec.mutable_data()->mutable_train()->add_inputs("/x");
  spec.mutable_data()->mutable_train()->set_labels("/y");
  spec.set_global_batch(8);
  spec.set_steps(1);
  spec.mutable_workers()->set_min(least);
  spec.mutable_workers()->set_max(most);
  return request;
}

}  // namespace ddp
