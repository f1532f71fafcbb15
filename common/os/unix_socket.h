#pragma once

#include <string>

#include "common/os/files.h"

// Stream sockets with abstract names, which need no folder and vanish with their process.

namespace ddp {

// Invalid if the name is taken.
UniqueFd ListenOnName(const std::string& name);

// Both are invalid unless the other side belongs to this user.
UniqueFd ConnectToName(const std::string& name);
UniqueFd AcceptOwnUser(const UniqueFd& listener);

}  // namespace ddp
