#include "tests/cuda_stand_in/forked_ranks.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <map>

#include <gtest/gtest.h>

#include "common/os/files.h"

namespace ddp {
namespace {

constexpr unsigned kSecondsToHang = 30;

struct SocketMailbox : runtime::Mailbox {
  // The first byte tells an empty message from the peer's end.
  void Send(int peer, const std::string& content) override {
    send(sockets.at(peer).get(), ("!" + content).data(), content.size() + 1, MSG_NOSIGNAL);
  }

  absl::StatusOr<std::string> Receive(int peer) override {
    char message[1024];
    const ssize_t size = recv(sockets.at(peer).get(), message, sizeof message, 0);
    if (size <= 0) return runtime::GenerationOver();
    return std::string(message + 1, size - 1);
  }

  std::map<int, UniqueFd> sockets;
};

}  // namespace

void RunForkedRanks(int ranks, const std::function<void(const runtime::Membership&)>& body) {
  std::vector<SocketMailbox> mailboxes(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (int peer = 0; peer < rank; ++peer) {
      int ends[2];
      ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
      mailboxes[rank].sockets[peer] = UniqueFd(ends[0]);
      mailboxes[peer].sockets[rank] = UniqueFd(ends[1]);
    }
  }
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < ranks; ++rank) {
    ASSERT_GE(children.emplace_back(fork()), 0);
    if (children.back() > 0) continue;
    SocketMailbox own = std::move(mailboxes[rank]);
    mailboxes.clear();
    ReportProgress();
    body({.rank = rank, .size = ranks, .host_ranks = {0, ranks}, .mailbox = &own});
    Die();
  }
  mailboxes.clear();
  for (int rank = 0; rank < ranks; ++rank) {
    int ending = 0;
    waitpid(children[rank], &ending, 0);
    EXPECT_EQ(ending, 0) << "rank " << rank << ": "
                         << (WIFEXITED(ending)             ? "an expectation failed"
                             : WTERMSIG(ending) == SIGALRM ? "it hangs"
                                                           : strsignal(WTERMSIG(ending)));
  }
}

void ReportProgress() { alarm(kSecondsToHang); }

void Die() {
  std::fflush(nullptr);
  _exit(::testing::Test::HasFailure() ? 1 : 0);
}

}  // namespace ddp
