// Carries out one tcgen05.mma from its descriptors alone, on mma.sync. FP8 is widened to fp16, which is
// exact.
#pragma once

#include "device/ptx/mma.cuh"
#include "device/ptx/model_state.cuh"
#include "device/ptx/shared.cuh"

namespace attngen::ptx::tcgen05::model {

DEVICE void require_modelled(SharedOperand operand) {
  MODEL_REQUIRE(operand.version == 1 && operand.swizzle == 2 && !operand.has_other_bits,
                "a bad shared memory descriptor");
}

DEVICE void require_modelled(const Product& product) {
  const Instruction shape(product.instruction);
  MODEL_REQUIRE(shape.rows == kRowCount && shape.columns % 16 == 0 && shape.columns >= 16 &&
                    shape.columns <= 256 && shape.d_format == 1 && shape.a_format == shape.b_format &&
                    shape.a_format <= !product.is_8_bit && !shape.a_transposed && !shape.has_other_bits,
                "a bad instruction descriptor");
  MODEL_REQUIRE(bits(product.d, 16, 16) == 0 && (product.a_is_shared || bits(product.a, 16, 16) == 0),
                "a product starts at a wrong row");
  if (product.a_is_shared) require_modelled(SharedOperand(product.a));
  require_modelled(SharedOperand(product.b));
}

// The elements at `depth` and the next, as two 16-bit floats. `byte(depth, i)` gives byte i of an element.
template <class Byte>
DEVICE uint32_t pair_at(int depth, bool is_8_bit, Byte byte) {
  if (!is_8_bit)
    return byte(depth, 0) | byte(depth, 1) << 8 | byte(depth + 1, 0) << 16 | byte(depth + 1, 1) << 24;
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(byte(depth, 0) | byte(depth + 1, 0) << 8)));
  return pair;
}

DEVICE void carry_out(const Product& product) {
  const Instruction shape(product.instruction);
  const SharedOperand a(product.a), b(product.b);
  const int element_bytes = product.is_8_bit ? 1 : 2, group = lane() / 4, pair = lane() % 4 * 2;
  const auto left = [&](int row, int depth) {
    return pair_at(depth, product.is_8_bit, [&](int at_depth, int i) {
      const int byte = at_depth * element_bytes + i;
      return product.a_is_shared ? load_shared_byte(a.address(row, at_depth, element_bytes, false) + i)
                                 : bits(at(product.a, row, byte / 4), byte % 4 * 8, 8);
    });
  };
  const auto right = [&](int column, int depth) {
    return pair_at(depth, product.is_8_bit, [&](int at_depth, int i) {
      return load_shared_byte(b.address(column, at_depth, element_bytes, shape.b_transposed) + i);
    });
  };
  NO_UNROLL
  for (int depth = pair; depth < 32 / element_bytes; depth += 16) {
    NO_UNROLL
    for (int row = group; row < kRowCount; row += 16) {
      const uint32_t rows[] = {left(row, depth), left(row + 8, depth), left(row, depth + 8),
                               left(row + 8, depth + 8)};
      NO_UNROLL
      for (int column = 0; column < shape.columns; column += 8) {
        const auto cell = [&](int i)->volatile uint32_t& {
          return at(product.d, row + i / 2 * 8, column + pair + i % 2);
        };
        float sums[4];
        UNROLL
        for (int i = 0; i < 4; ++i)
          sums[i] = product.accumulate || depth >= 16 ? __uint_as_float(cell(i)) : 0.f;
        const uint32_t first = right(column + group, depth), second = right(column + group, depth + 8);
        shape.a_format ? mma<Dtype::bf16>(sums, rows, first, second)
                       : mma<Dtype::fp16>(sums, rows, first, second);
        UNROLL
        for (int i = 0; i < 4; ++i) cell(i) = __float_as_uint(sums[i]);
      }
    }
  }
}

}  // namespace attngen::ptx::tcgen05::model
