#include "worker/runtime/comm/host_process_group.h"

#include <netinet/in.h>
#include <poll.h>

#include <cstring>
#include <random>

#include "tests/support/helpers.h"
#include "tests/support/post_office.h"
#include "worker/runtime/comm/collectives.h"
#include "worker/runtime/comm/tcp/tcp_links.h"

namespace ddp::runtime {
namespace {

std::vector<std::byte> Message(int from, int to, int round, size_t size) {
  std::vector<std::byte> bytes(size);
  std::mt19937 random(1000 * from + 100 * to + round);
  for (std::byte& each : bytes) each = static_cast<std::byte>(random());
  return bytes;
}

void ExchangeAllWays(const Membership& membership, ProcessGroup& group, int round) {
  constexpr size_t kMessageSizes[] = {400'003, 1, 5000};  // The first is larger than a ring.
  std::deque<std::vector<std::byte>> buffers;
  std::vector<PeerBuffer> sends;
  std::vector<PeerBuffer> receives;
  for (const size_t size : kMessageSizes) {
    for (int peer = 0; peer < membership.size; ++peer) {
      if (peer == membership.rank) continue;
      sends.push_back({peer, buffers.emplace_back(Message(membership.rank, peer, round, size))});
      receives.push_back({peer, buffers.emplace_back(size)});
    }
  }
  ASSERT_EQ(group.Exchange(sends, receives), absl::OkStatus());
  for (const auto& [peer, data] : receives) {
    EXPECT_TRUE(std::equal(data.begin(), data.end(),
                           Message(peer, membership.rank, round, data.size()).begin()));
  }
}

TEST(HostProcessGroup, DeliversInOrderOverEveryTransport) {
  const std::pair<std::vector<int>, std::string> layouts[] = {
      {{5}, "shared memory"}, {{1, 1, 1}, "tcp"}, {{2, 3}, "shared memory + tcp"}};
  for (const auto& layout : layouts) {
    PostOffice::RunRanks(layout.first, [&](const Membership& membership) {
      const auto group = JoinHostProcessGroup(membership).value();
      EXPECT_EQ(group->Describe(), layout.second);
      for (int round = 0; round < 4; ++round) ExchangeAllWays(membership, *group, round);
      EXPECT_EQ(Barrier(*group), absl::OkStatus());
    });
  }
}

// Calls the address in an invitation before its addressee can.
class Eavesdropped : public Mailbox {
 public:
  explicit Eavesdropped(Mailbox& real) : real_(real) {}

  void Send(int peer, const std::string& content) override { real_.Send(peer, content); }

  absl::StatusOr<std::string> Receive(int peer) override {
    const std::string invitation = real_.Receive(peer).value();
    sockaddr_in address = {};
    std::memcpy(&address, invitation.data(), sizeof address);
    for (const std::string& guess : {std::string(), std::string("short"), std::string(16, '\0')}) {
      const UniqueFd& link = strangers.emplace_back(socket(AF_INET, SOCK_STREAM, 0));
      EXPECT_EQ(connect(link.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
      send(link.get(), guess.data(), guess.size(), 0);
    }
    return invitation;
  }

  std::vector<UniqueFd> strangers;

 private:
  Mailbox& real_;
};

TEST(TcpLinks, AStrangerWhoCallsFirstGetsNothing) {
  PostOffice::RunRanks({1, 1}, [](Membership membership) {
    Eavesdropped mailbox(*membership.mailbox);
    membership.mailbox = &mailbox;
    const std::vector<UniqueFd> links = ConnectToOtherHosts(membership).value();
    char byte = 0;
    if (membership.rank == 0) {
      EXPECT_EQ(send(links[1].get(), "x", 1, 0), 1);
      return;
    }
    ASSERT_EQ(mailbox.strangers.size(), 3);
    for (const UniqueFd& link : mailbox.strangers) EXPECT_LE(recv(link.get(), &byte, 1, 0), 0);
    pollfd arrival = {links[0].get(), POLLIN};
    poll(&arrival, 1, -1);
    EXPECT_EQ(recv(links[0].get(), &byte, 1, 0), 1);
  });
}

TEST(HostProcessGroup, ReportsAPeerThatLeft) {
  PostOffice::RunRanks({1, 1}, [](const Membership& membership) {
    const auto group = JoinHostProcessGroup(membership).value();
    ASSERT_EQ(Barrier(*group), absl::OkStatus());
    if (membership.rank == 1) return;
    std::byte value{};
    const PeerBuffer receive = {1, {&value, 1}};
    EXPECT_TRUE(IsPeerLost(group->Exchange({}, {&receive, 1})));
  });
}

}  // namespace
}  // namespace ddp::runtime
