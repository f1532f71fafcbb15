#pragma once

#include <string>

namespace ddp {

// ddp-worker's flags. Empty and zero mean "work it out".
struct WorkerOptions {
  std::string coordinator;
  std::string name;
  std::string host;
  std::string advertise;
  std::string device = "auto";
  int threads = 0;
  bool allow_commands = false;
};

}  // namespace ddp
