#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "worker/runtime/comm/shm/doorbell.h"

namespace ddp::engine::cpu {

// Threads that run one function together. The thread that owns the team is its member 0.
class ThreadTeam {
 public:
  // Every member first calls `prepare`.
  ThreadTeam(int size, void (*prepare)());
  ~ThreadTeam();

  // Calls work(member) on every member, and returns when all have returned.
  void Run(const std::function<void(int member)>& work);

 private:
  void Serve(int member);

  const std::function<void(int)>* work_ = nullptr;  // Null tells the members to leave.
  std::atomic<uint64_t> round_ = 0;
  std::atomic<size_t> busy_ = 0;
  std::vector<std::thread> threads_;
  runtime::Doorbell started_;
  runtime::Doorbell finished_;
};

}  // namespace ddp::engine::cpu
