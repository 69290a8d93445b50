// Stands in for a warp on the CPU. Its first lane is alone, so it sees every 32nd of what lanes share out.
#pragma once

namespace attngen::ptx {

constexpr unsigned kAllLanes = 1;

inline int lane() { return 0; }

}  // namespace attngen::ptx

inline int __reduce_min_sync(unsigned, int own) { return own; }
inline int __reduce_max_sync(unsigned, int own) { return own; }
