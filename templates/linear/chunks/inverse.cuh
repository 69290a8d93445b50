// T = (I + L)^-1 diag(beta), by substitution: a series of powers of L would overflow on equal keys. The
// blocks on the diagonal are inverted in float32, and the others follow from products in fp16, which has more
// digits than bf16. Until the end, T's tile holds the blocks of L below its diagonal, and the inverses on it.
#pragma once

#include "linear/chunks/stage.cuh"

namespace attngen::linear::chunks {

// Only what is below the block's diagonal is read. The band's rows of the tile are scratch memory here, so
// the other blocks of L come afterwards.
template <class Config>
DEVICE void invert_own_block(const Stage<Config>& stage, const Block& block) {
  struct alignas(16) Row {
    float values[kBandRows + 4];  // the rest keeps rows off one another's banks
  };
  Row* const rows = &stage.template at<Row>(stage.kT, stage.band() * kBandRows, 0);
  const int lane = stage.lane();
  UNROLL
  for (int i = 0; i < 4; ++i) {
    float* const pair = rows[fragment::row(lane, i % 2)].values + fragment::column(lane, i / 2 * 2);
    *reinterpret_cast<float2*>(pair) = {block[2 * i], block[2 * i + 1]};
  }
  __syncwarp();

  // Each lane solves (I + L) t = e for one column of the identity.
  float t[kBandRows];
  UNROLL
  for (int i = 0; i < kBandRows; ++i) {
    t[i] = i == lane % kBandRows;
    UNROLL
    for (int j = 0; j < i; ++j) t[i] -= rows[i].values[j] * t[j];
  }
  __syncwarp();

  const bool has_second_half = lane >= kBandRows;
  Channels half;
  UNROLL
  for (int i = 0; i < Channels::kCount; ++i)
    half.values[i] = has_second_half ? t[Channels::kCount + i] : t[i];
  stage.at(stage.kT, stage.band() * kBandRows + lane % kBandRows, 2 * stage.band() + has_second_half) =
      half.to_chunk<Dtype::fp16>();
}

// Follows a barrier after all blocks are stored. Band b finds its rows of Tᵀ from left to right:
//   Tᵀ[b, a] = -(sum over b <= m < a of Tᵀ[b, m] L[a, m]ᵀ) Tᵀ[a, a]
template <class Config>
DEVICE void finish_inverse(const Stage<Config>& stage) {
  const int lane = stage.lane(), own = stage.band();
  const auto down_first = [&](int block) {
    return stage.address(stage.kT) + Square::offset(block * kBandRows + lane % 16, 2 * block + lane / 16);
  };
  PackedBlock found[kBands] = {}, operand;  // by their distance from the diagonal
  ptx::load_matrices(found[0], down_first(own));
  UNROLL
  for (int distance = 1; distance < kBands; ++distance) {
    if (own + distance >= kBands) continue;
    const int row = (own + distance) * kBandRows + lane / 16 * 8 + lane % 8;
    Block sum = {}, product = {};
    UNROLL
    for (int earlier = 0; earlier < distance; ++earlier) {
      ptx::load_matrices(operand,
                         stage.address(stage.kT) + Square::offset(row, 2 * (own + earlier) + lane / 8 % 2));
      warp::mma_16x16<Dtype::fp16>(sum, found[earlier], operand);
    }
    UNROLL
    for (float& value : sum) value = -value;
    pack_block<Dtype::fp16>(found[distance], sum);
    ptx::load_matrices_transposed(operand, down_first(own + distance));
    warp::mma_16x16<Dtype::fp16>(product, found[distance], operand);
    pack_block<Dtype::fp16>(found[distance], product);
  }
  stage.sync();

  const float beta[2] = {stage.factors.beta[stage.row(0)], stage.factors.beta[stage.row(1)]};
  UNROLL
  for (int distance = 0; distance < kBands; ++distance) {  // those that wrap around are zeros
    Block block;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const float2 pair = ptx::unpack<Dtype::fp16>(found[distance][i]);
      block[2 * i] = pair.x * beta[i % 2], block[2 * i + 1] = pair.y * beta[i % 2];
    }
    store_block<Config::kDtype>(stage, stage.kT, (own + distance) % kBands, block);
  }
}

}  // namespace attngen::linear::chunks
