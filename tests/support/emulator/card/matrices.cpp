// ldmatrix, stmatrix and movmatrix. Lane 4 r + c holds elements 2 c and 2 c + 1 of row r of an 8x8 matrix.
#include <cstring>

#include "../kernel/machine.h"
#include "memory.h"
#include "warps.h"

namespace emulator {
namespace {

struct MatrixOperands {
  uint32_t address;
  Words value;
};

uint16_t& element(MatrixOperands** lanes, int matrix, int row, int column, bool transposes) {
  if (transposes) std::swap(row, column);
  return reinterpret_cast<uint16_t*>(&lanes[4 * row + column / 2]->value.at[matrix])[column % 2];
}

Words move_rows(const char* instruction, Use use, int count, bool transposes, MatrixOperands own) {
  as_whole_warp(instruction, own, [&](MatrixOperands** lanes) {
    for (int row = 0; row < 8 * count; ++row) {
      auto* shared = reinterpret_cast<uint16_t*>(access_shared({lanes[row]->address, 16}, use, 16));
      for (int column = 0; column < 8; ++column) {
        uint16_t& held = element(lanes, row / 8, row % 8, column, transposes);
        use == Use::read ? held = shared[column] : shared[column] = held;
      }
    }
  });
  return own.value;
}

}  // namespace

Words load_matrices(int count, bool transposes, uint32_t address) {
  return move_rows(transposes ? "ldmatrix.trans" : "ldmatrix", Use::read, count, transposes, {address, {}});
}

void store_matrices(int count, bool transposes, uint32_t address, Words value) {
  move_rows(transposes ? "stmatrix.trans" : "stmatrix", Use::write, count, transposes, {address, value});
}

uint32_t transpose_matrix(uint32_t value) {
  MatrixOperands own{0, {value}};
  as_whole_warp("movmatrix", own, [](MatrixOperands** lanes) {
    for (int i = 0; i < 64; ++i)
      element(lanes, 1, i / 8, i % 8, true) = element(lanes, 0, i / 8, i % 8, false);
  });
  return own.value.at[1];
}

}  // namespace emulator
