#pragma once

#include <string>

// Builds of one numerics version compute the same bits. Raise it with any change to what the engine
// computes, on either back end; CONTRIBUTING.md says how.
#define DDP_NUMERICS "numerics 1"

namespace ddp::engine {

inline int NumericsVersion() { return std::stoi(&DDP_NUMERICS[sizeof "numerics"]); }

// What ProbeNumerics gives on every sound CPU, in this version.
inline constexpr char kProbeDigest[] = "b6c0b9b8";

}  // namespace ddp::engine
