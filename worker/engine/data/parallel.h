#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace ddp::engine {

// Calls work(i) for each i below `count`, on up to `threads` threads. It must not throw.
template <typename Work>
void InParallel(int64_t count, int threads, const Work& work) {
  std::atomic<int64_t> next = 0;
  const auto serve = [&] {
    for (int64_t i = next++; i < count; i = next++) work(i);
  };
  std::vector<std::jthread> helpers;
  for (int64_t i = 1; i < threads && i < count; ++i) helpers.emplace_back(serve);
  serve();
}

}  // namespace ddp::engine
