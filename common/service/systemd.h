#pragma once

#include <memory>
#include <string>

#include "common/base/periodic.h"

// Outside a systemd unit, these do nothing.

namespace ddp {

// Such as "READY=1".
void TellSystemd(const std::string& state);

// Feeds the unit's watchdog for as long as `is_alive` answers true. Null if there is no watchdog.
std::unique_ptr<Periodic> FeedWatchdog(std::function<bool()> is_alive);

}  // namespace ddp
