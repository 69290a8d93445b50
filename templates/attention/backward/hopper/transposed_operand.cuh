// The A of a warpgroup's product that lies transposed in shared memory.
#pragma once

#include "device/products.cuh"

namespace attngen {
namespace ptx {

struct TransposedDescriptor {
  uint64_t bits;
};

}  // namespace ptx

namespace warpgroup {

// A's 64 rows are one slab of a SwizzledTile's channels, and the inner dimension runs down the tile's rows.
template <class Tile>
class Transposed {
 public:
  DEVICE Transposed(uint32_t address, int slab) : operand_(address + slab * Tile::kSlabBytes) {}
  DEVICE ptx::TransposedDescriptor operator[](int slice) const { return {operand_[slice]}; }

 private:
  Operand<Tile, Inner::rows> operand_;
};

}  // namespace warpgroup
}  // namespace attngen
