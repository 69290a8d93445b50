// T = (I + L)^-1 diag(beta), by substitution: a series of powers of L would overflow on equal keys. Its
// 8 x 8 blocks on the diagonal are inverted in float32, and the rest follows from products in fp16, which has
// more digits than bf16. Until the end, a `scratch` tile, which may be T's own, holds the blocks of L below
// its diagonal, and the inverses on it.
#pragma once

#include "linear/chunks/stage.cuh"

namespace attngen::linear::chunks {

// Only what is below the block's diagonal is read. With A and D the inverses of the quarters on its diagonal,
// and C the quarter below, the quarter that joins them is -D C A. The block's place in the tile first holds
// those two quarters in float32.
template <class Config>
DEVICE void invert_own_block(const Stage<Config>& stage, int scratch, const Block& block) {
  constexpr int kSide = kBandRows / 2;
  const int lane = stage.lane(), first_row = stage.band() * kBandRows, first_chunk = 2 * stage.band();
  UNROLL
  for (int i = 0; i < 2; ++i) {
    float2* const pairs = &stage.template at<float2>(scratch, stage.row(i), first_chunk + lane % 4 / 2);
    pairs[lane % 2] = {block[6 * i], block[6 * i + 1]};
  }
  __syncwarp();

  // All reads start at once, since each takes long while products run.
  const int own = lane / kBandRows, column = lane % kBandRows;
  const uint32_t start = stage.address(scratch) + Square::offset(first_row + own * kSide, first_chunk);
  float l[kSide][kSide];
  UNROLL
  for (int i = 1; i < kSide; ++i) {
    UNROLL
    for (int j = 0; j < i; j += 4) {
      const uint4 four = ptx::load_shared(start ^ Square::offset(i, j / 4));
      l[i][j] = bit_cast<float>(four.x), l[i][j + 1] = bit_cast<float>(four.y);
      l[i][j + 2] = bit_cast<float>(four.z), l[i][j + 3] = bit_cast<float>(four.w);
    }
  }
  // Half of the lanes solve (I + L) t = e, each for one column of a quarter's identity. The others get zeros.
  Channels t;
  UNROLL
  for (int i = 0; i < kSide; ++i) {
    t.values[i] = i == column;
    UNROLL
    for (int j = 0; j < i; ++j) t.values[i] -= l[i][j] * t.values[j];
  }
  __syncwarp();
  stage.at(scratch, first_row + own * kSide + lane % kSide, first_chunk + (own ^ column / kSide)) =
      t.to_chunk<Dtype::fp16>();
  __syncwarp();

  const auto upper_pair = [&](int chunk) -> uint32_t& {
    return stage.at(scratch, stage.row(0), first_chunk + chunk).words[lane % 4];
  };
  PackedBlock untransposed;
  ptx::load_matrices_transposed(
      untransposed, stage.address(scratch) + Square::offset(first_row + column, first_chunk + own));
  float half[4] = {}, whole[4] = {};
  ptx::mma<Dtype::fp16>(half, {upper_pair(0)}, ptx::pack<Dtype::fp16>(-block[2], -block[3]), 0);
  ptx::mma<Dtype::fp16>(whole, {ptx::pack<Dtype::fp16>(half[0], half[1])}, untransposed[3], 0);
  upper_pair(1) = ptx::pack<Dtype::fp16>(whole[0], whole[1]);
}

// Follows a barrier after all blocks are stored. Band b finds its rows of Tᵀ from left to right:
//   Tᵀ[b, a] = -(sum over b <= m < a of Tᵀ[b, m] L[a, m]ᵀ) Tᵀ[a, a]
template <class Config>
DEVICE void finish_inverse(const Stage<Config>& stage, int scratch) {
  const int lane = stage.lane(), own = stage.band();
  const uint32_t down_first = Square::offset(lane % 16, lane / 16),
                 across_first = Square::offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
  const auto address_of = [&](uint32_t start, unsigned row, unsigned column) {  // of a block
    return stage.address(scratch) + Square::advance(start, row * kBandRows, column % kBands * 2);
  };
  const float beta[2] = {stage.factors.beta[stage.row(0)], stage.factors.beta[stage.row(1)]};
  PackedBlock found[kBands] = {}, scaled[kBands] = {}, operand;  // by their distance from the diagonal
  ptx::load_matrices(found[0], address_of(down_first, own, own));
  UNROLL
  for (int i = 0; i < 4; ++i) {
    const float2 pair = ptx::unpack<Dtype::fp16>(found[0][i]);
    scaled[0][i] = ptx::pack<Config::kDtype>(pair.x * beta[i % 2], pair.y * beta[i % 2]);
  }
  UNROLL
  for (int distance = 1; distance < kBands; ++distance) {
    if (own + distance >= kBands) continue;
    Block sum = {}, product = {};
    UNROLL
    for (int earlier = 0; earlier < distance; ++earlier) {
      ptx::load_matrices(operand, address_of(across_first, own + distance, own + earlier));
      warp::mma_16x16<Dtype::fp16>(sum, found[earlier], operand);
    }
    ptx::load_matrices_transposed(operand, address_of(down_first, own + distance, own + distance));
    UNROLL
    for (uint32_t& pair : operand) pair ^= 0x80008000u;  // the formula's sign
    pack_block<Dtype::fp16>(found[distance], sum);
    warp::mma_16x16<Dtype::fp16>(product, found[distance], operand);
    pack_block<Dtype::fp16>(found[distance], product);
    UNROLL
    for (int i = 0; i < 8; ++i) product[i] *= beta[i / 2 % 2];
    pack_block<Config::kDtype>(scaled[distance], product);
  }
  if (scratch == stage.kT) stage.sync();

  UNROLL
  for (int distance = 0; distance < kBands; ++distance)  // those that wrap around are zeros
    store_packed(stage, stage.kT, (own + distance) % kBands, scaled[distance]);
}

}  // namespace attngen::linear::chunks
