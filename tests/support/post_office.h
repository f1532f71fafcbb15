#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "worker/runtime/comm/membership.h"

namespace ddp {

// Runs one thread a rank, and carries their messages as a coordinator would.
class PostOffice {
 public:
  // `hosts` gives the number of ranks on each pretended host. All of them listen on loopback.
  static void RunRanks(const std::vector<int>& hosts,
                       const std::function<void(const runtime::Membership&)>& body) {
    PostOffice office;
    int size = 0;
    for (const int count : hosts) size += count;
    std::vector<std::jthread> threads;
    int first = 0;
    for (const int count : hosts) {
      for (int rank = first; rank < first + count; ++rank) {
        threads.emplace_back([&, rank, host = Range{first, first + count}] {
          Box box(office, rank);
          body({rank, size, host, "127.0.0.1", &box});
        });
      }
      first += count;
    }
  }

 private:
  class Box : public runtime::Mailbox {
   public:
    Box(PostOffice& office, int rank) : office_(office), rank_(rank) {}

    void Send(int peer, const std::string& content) override {
      const std::lock_guard lock(office_.mutex_);
      office_.messages_[{rank_, peer}].push_back(content);
      office_.arrived_.notify_all();
    }

    absl::StatusOr<std::string> Receive(int peer) override {
      std::unique_lock lock(office_.mutex_);
      std::deque<std::string>& queue = office_.messages_[{peer, rank_}];
      office_.arrived_.wait(lock, [&] { return !queue.empty(); });
      std::string content = queue.front();
      queue.pop_front();
      return content;
    }

   private:
    PostOffice& office_;
    int rank_;
  };

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::map<std::pair<int, int>, std::deque<std::string>> messages_;
};

}  // namespace ddp
