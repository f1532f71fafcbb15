#include "common/service/systemd.h"

#include <systemd/sd-daemon.h>

namespace ddp {

void TellSystemd(const std::string& state) { sd_notify(0, state.c_str()); }

std::unique_ptr<Periodic> FeedWatchdog(std::function<bool()> is_alive) {
  uint64_t microseconds = 0;
  if (sd_watchdog_enabled(0, &microseconds) <= 0) return nullptr;
  return std::make_unique<Periodic>(absl::Microseconds(microseconds / 3),
                                    [is_alive = std::move(is_alive)] {
                                      if (is_alive()) TellSystemd("WATCHDOG=1");
                                    });
}

}  // namespace ddp
