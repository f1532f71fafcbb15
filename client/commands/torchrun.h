#pragma once

#include "client/commands/commands.h"

// What `ddpctl run` does with torchrun's own flags.

namespace ddp {

struct TorchrunFlag {
  const char* name;
  // If so, PyTorch's agent takes the whole command line, as it does for several hosts.
  bool needs_agent;
  bool has_value = true;
};

// Those that RunOptions has no field for.
inline constexpr TorchrunFlag kTorchrunFlags[] = {{"node-rank", false},
                                                  {"master-addr", false},
                                                  {"master-port", false},
                                                  {"local-addr", false},
                                                  {"rdzv-backend", false},
                                                  {"rdzv-endpoint", false},
                                                  {"rdzv-id", false},
                                                  {"rdzv-conf", false},
                                                  {"monitor-interval", false},
                                                  {"start-method", false},
                                                  {"role", false},
                                                  {"log-dir", false},
                                                  {"redirects", false},
                                                  {"tee", false},
                                                  {"local-ranks-filter", false},
                                                  {"log-line-prefix-template", true},
                                                  {"duplicate-stdout-filters", true},
                                                  {"duplicate-stderr-filters", true},
                                                  {"logs-specs", true},
                                                  {"event-log-handler", true},
                                                  {"numa-binding", true},
                                                  {"signals-to-handle", true},
                                                  {"shutdown-timeout", true},
                                                  {"exit-barrier-timeout", true},
                                                  {"run-path", true, false},
                                                  {"virtual-local-rank", true, false}};

// PET_NNODES and the like stand for the flags that were not given.
absl::StatusOr<RunOptions> WithPetVariables(RunOptions options);

// The flag that only PyTorch's agent can serve, or "".
std::string FlagForAgent(const RunOptions& options);
// Returns only on failure.
absl::Status BecomeAgent(const std::string& python, const RunOptions& options);

// Turns the rest into `options`' own fields.
absl::Status ApplyTorchrunFlags(RunOptions& options);

// Replaces this process. It returns only on failure.
absl::Status Execute(std::vector<std::string> words);

}  // namespace ddp
