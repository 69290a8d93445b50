// When a row of a dispatch table serves a call.
#pragma once

#include <algorithm>
#include <string>

#include "host/table/table.h"

namespace attngen::table {

inline bool is_tegra(int sm) { return sm == 87 || sm == 101; }

// A cubin runs on later minor versions too, but never crosses to or from a Tegra.
inline bool runs_on(int cubin_sm, int card_sm) {
  if (is_tegra(cubin_sm) || is_tegra(card_sm)) return cubin_sm == card_sm;
  return cubin_sm / 10 == card_sm / 10 && cubin_sm <= card_sm;
}

inline bool suits(const Kernel& kernel, const Target& target) {
  const bool backend_fits = target.backend == Backend::any || target.backend == kernel.backend;
  const bool sm_fits =
      kernel.backend == Backend::portable ? runs_on(kernel.sm, target.sm) : kernel.sm == target.sm;
  return backend_fits && sm_fits;
}

inline bool holds(const Kernel& kernel, HeadDim size) {
  return size.qk <= kernel.tiles.dim_qk && std::min(size.v, kSliceChannels) <= kernel.tiles.dim_v;
}

inline bool serves(const Row& row, const Variant& variant, const Target& target) {
  return !(variant.values & ~row.serves) && holds(row.kernel, variant.head_dim) &&
         suits(row.kernel, target) && row.first_card_sm <= target.sm;
}

// Says what the library lacks, where no row serves, and how to build it.
std::string explain_miss(const Family& family, const Variant& variant, const Target& target);

}  // namespace attngen::table
