#pragma once

#include <memory>
#include <optional>

#include "ddp/v1/trainer.pb.h"
#include "worker/runtime/comm/process_group.h"

namespace ddp::runtime {

// A trainer's line to whoever decides which generation it is in.
class SupervisorLink {
 public:
  // An assignment or a stop, and the token that fires when another order has come.
  struct Order {
    v1::TrainerCommand command;
    std::stop_token over;
  };

  virtual ~SupervisorLink() = default;

  // The latest order, once there is a new one.
  virtual Order NextOrder() = 0;
  // With the other ranks of the latest order's generation.
  virtual absl::StatusOr<std::unique_ptr<ProcessGroup>> Connect(const Order& order) = 0;
  // A Stop with `hand_over`, which is no order: it ends no generation.
  virtual std::optional<v1::Stop> Notice() { return std::nullopt; }
  // Stays after a Stop with `may_refuse`, and waits for the next order.
  virtual void Refuse(const std::string& /*why*/) {}
  // An output folder that has the assignment's checkpoint, or "" if that cannot be had.
  virtual absl::StatusOr<std::string> FetchCheckpoint() { return ""; }
  // Any thread may call it.
  virtual void Report(const v1::TrainerEvent& event) = 0;

  // A trainer's last word. `joining` is as in TrainerExit.
  void ReportExit(v1::TrainerExit::Cause cause, const std::string& error,
                  const std::optional<v1::JobResult>& result, bool joining = false);
};

// For a trainer without a cluster. It has one generation of one rank, and prints its warnings.
class SoloLink : public SupervisorLink {
 public:
  Order NextOrder() override;
  absl::StatusOr<std::unique_ptr<ProcessGroup>> Connect(const Order& order) override;
  void Report(const v1::TrainerEvent& event) override;

 private:
  bool assigned_ = false;
};

}  // namespace ddp::runtime
