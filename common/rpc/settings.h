#pragma once

#include <string>

#include "common/base/status.h"

namespace CLI {
class App;
}

namespace ddp {

struct CoordinatorAccess;

// Gives each flag of `app` that the command line left out its value from the environment
// (--tls-key is DDP_TLS_KEY) or else from `file`, which is YAML. "" is no file. A flag that
// `subcommand` has too counts as given if it was given there.
absl::Status ApplySettings(CLI::App& app, const std::string& file,
                           const CLI::App* subcommand = nullptr);

// --coordinator, --ca and --token-file.
void AddAccessFlags(CLI::App& app, CoordinatorAccess& access);

}  // namespace ddp
