// Compares the kernels' encoders, and the model's decoders and layouts, with the headers of NVIDIA's CUTLASS.
// It prints each difference, and then the number of comparisons.
#include <cstdio>
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cute/tensor.hpp>

#include "device/ptx/tcgen05_descriptors.h"
#include "device/swizzled_tile.h"
#include "model_layouts.h"

namespace {

namespace tcgen05 = attngen::ptx::tcgen05;
namespace model = tcgen05::model;
using attngen::Dtype;
using cute::Int;
using cute::UMMA::Major;

int comparisons = 0;

void expect(const char* what, uint64_t ours, uint64_t theirs) {
  ++comparisons;
  if (ours != theirs) std::printf("DIFFERENT %s: %#lx, and CUTLASS has %#lx\n", what, ours, theirs);
}

template <class Element, int kColumns, Major kMajor>
void compare_instruction(Dtype dtype) {
  const auto theirs = cute::UMMA::make_instr_desc<Element, Element, float, 128, kColumns, Major::K, kMajor>();
  expect("instruction", tcgen05::instruction(dtype, kColumns, kMajor == Major::MN), theirs.desc_);
  const model::Instruction decoded(theirs.desc_);
  expect("rows", decoded.rows, 128);
  expect("columns", decoded.columns, kColumns);
  expect("formats", decoded.a_format << 8 | decoded.b_format << 4 | decoded.d_format,
         theirs.a_format_ << 8 | theirs.b_format_ << 4 | theirs.c_format_);
  expect("transposed", decoded.b_transposed, kMajor == Major::MN);
  expect("other bits of an instruction", decoded.has_other_bits, false);
}

// `tile` goes from (row or column, depth) to an element, unswizzled; the first instruction reads 32 bytes of
// depth.
template <class Element, Major kMajor, int kCount, class Tile>
void compare_operand(Tile tile, uint32_t slab_bytes) {
  constexpr int kDepth = 32 / sizeof(Element);
  constexpr uint32_t kStart = 0x8400;
  const auto tensor = cute::make_tensor(cute::make_smem_ptr<Element>(nullptr), tile);
  const auto first =
      cute::local_tile(tensor, cute::Shape<Int<kCount>, Int<kDepth>>{}, cute::make_coord(0, 0));
  auto theirs = cute::UMMA::make_umma_desc<kMajor>(first);
  theirs.start_address_ = kStart >> 4;
  // Within one slab the hardware has no use for the offset between slabs.
  if (kMajor == Major::MN && kCount * sizeof(Element) <= 128) theirs.leading_byte_offset_ = slab_bytes >> 4;
  expect("operand", tcgen05::shared_operand(kStart, slab_bytes), theirs.desc_);

  const model::SharedOperand decoded(theirs.desc_);
  expect("mode", decoded.version << 8 | decoded.swizzle << 4 | decoded.has_other_bits, 0x120);
  for (int index = 0; index < kCount; ++index) {
    for (int depth = 0; depth < kDepth; ++depth) {
      const uint32_t place = reinterpret_cast<uintptr_t>(&first(index, depth));
      expect("the model's address", decoded.address(index, depth, sizeof(Element), kMajor == Major::MN),
             kStart + place);
      const uint32_t row = kMajor == Major::MN ? depth : index,
                     byte = (kMajor == Major::MN ? index : depth) * sizeof(Element);
      expect("a buffer's address", attngen::SwizzledTile<128, 128>::offset(row, byte / 16) + byte % 16,
             place);
    }
  }
}

template <class Element>
void compare_products(Dtype dtype) {
  compare_instruction<Element, 128, Major::K>(dtype);
  compare_instruction<Element, 128, Major::MN>(dtype);
  compare_instruction<Element, 64, Major::MN>(dtype);
  const cute::Shape<Int<128>, Int<128>> shape;
  compare_operand<Element, Major::K, 128>(
      cute::tile_to_shape(cute::UMMA::Layout_K_SW128_Atom<Element>{}, shape), 16);
  const auto values =
      cute::tile_to_shape(cute::UMMA::Layout_MN_SW128_Atom<Element>{}, shape, cute::Step<Int<2>, Int<1>>{});
  compare_operand<Element, Major::MN, 128>(values, attngen::SwizzledTile<128, 128>::kSlabBytes);
}

// CUTLASS counts in bits. `registers` goes from (thread, bit) to a bit of the 16 rows, which `cells` places.
template <class Registers, class Cells>
void compare_fragment(Registers registers, Cells cells, model::Cell (*cell_of)(int, int)) {
  for (int thread = 0; thread < 32; ++thread) {
    for (int index = 0; index < 16; ++index) {
      const model::Cell cell = cell_of(thread, index);
      expect("cell", tcgen05::cell(cell.row, cell.column), cells(registers(thread, 32 * index)) / 32);
    }
  }
}

}  // namespace

int main() {
  compare_products<cute::half_t>(Dtype::fp16);
  compare_products<cute::bfloat16_t>(Dtype::bf16);
  compare_products<cute::float_e4m3_t>(Dtype::fp8);
  using Load = cute::Copy_Traits<cute::SM100_TMEM_LOAD_16dp256b4x>;
  using Store = cute::Copy_Traits<cute::SM100_TMEM_STORE_16dp256b4x>;
  using StoreWords = cute::Copy_Traits<cute::SM100_TMEM_STORE_16dp128b8x>;
  compare_fragment(Load::DstLayout{}, Load::ValID{}, model::cell_16x256b);
  compare_fragment(Store::SrcLayout{}, Store::ValID{}, model::cell_16x256b);
  compare_fragment(StoreWords::SrcLayout{}, StoreWords::ValID{}, model::cell_16x128b);
  std::printf("\n%d compared\n", comparisons);
}
