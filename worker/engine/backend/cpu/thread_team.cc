#include "worker/engine/backend/cpu/thread_team.h"

namespace ddp::engine::cpu {

ThreadTeam::ThreadTeam(int size, void (*prepare)()) {
  prepare();
  for (int member = 1; member < size; ++member) {
    threads_.emplace_back([this, member, prepare] {
      prepare();
      Serve(member);
    });
  }
}

ThreadTeam::~ThreadTeam() {
  work_ = nullptr;
  ++round_;
  started_.Ring();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadTeam::Run(const std::function<void(int)>& work) {
  work_ = &work;
  busy_ = threads_.size();
  ++round_;
  started_.Ring();
  work(0);
  finished_.Await([&] { return busy_ == 0; });
}

void ThreadTeam::Serve(int member) {
  for (uint64_t served = 0;; ++served) {
    started_.Await([&] { return round_ > served; });
    if (work_ == nullptr) return;
    (*work_)(member);
    if (--busy_ == 0) finished_.Ring();
  }
}

}  // namespace ddp::engine::cpu
