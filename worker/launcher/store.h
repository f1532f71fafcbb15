#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace ddp {

// The keys and the protocol of PyTorch's TCPStore, without the sockets.
class Store {
 public:
  struct Client {
    std::string input;
    std::string output;
    bool is_known = false;
    std::optional<std::vector<std::string>> awaited;
    int64_t awaited_count = 0;  // In a barrier, what its key must reach.
  };

  // Carries out the whole queries in its input, which may also end other clients' waits. An error
  // should close the connection.
  absl::Status Answer(Client& client);

  std::map<int, Client> clients;

 private:
  class Query;

  absl::Status Execute(Query& query, Client& client);
  bool Has(const std::vector<std::string>& keys) const;
  int64_t Count(const std::string& key) const;
  void EndWaits();

  std::map<std::string, std::string> values_;
  std::map<std::string, std::deque<std::string>> queues_;
};

}  // namespace ddp
