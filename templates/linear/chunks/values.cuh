// A sheet's tile of V, which then carries its results out. Each warp has 16 channels of the tile to itself,
// so none waits for another. In registers they are transposed: tokens run along the columns.
#pragma once

#include "linear/chunks/stage.cuh"

namespace attngen::linear::chunks {

class ValueTile {
 public:
  template <class Config>
  DEVICE ValueTile(const Stage<Config>& stage, int sheet)
      : tile_(stage.values + sheet * Square::kBytes), seat_(stage), sheet_(sheet) {}

  DEVICE int first_channel(const Span& span) const { return span.first_row + sheet_ * kSheetRows; }

  DEVICE void start_loading(const Problem& problem, const Span& span) const {
    start_loading(problem, span, span.row, span.count);
  }

  // Once the lane is done with the tile. After a piece's last chunk there is nothing to load.
  DEVICE void start_loading_next(const Problem& problem, const Span& span) const {
    __syncwarp();
    if (span.tokens_left) start_loading(problem, span, span.row + span.count, span.next_count());
  }

  // Those of all the warpgroup's sheets may be read afterwards.
  DEVICE void make_ready(const Span&) const {
    ptx::drain_copies();
    __syncwarp();
  }
  DEVICE void read(PackedBlock& values, int block) const {
    ptx::load_matrices_transposed(values, matrices(block));
  }
  DEVICE void read(PackedTokens& values) const {
    UNROLL
    for (int block = 0; block < kBands; ++block) read(values[block], block);
  }

  template <Dtype kDtype>
  DEVICE void store_results(const Problem& problem, const Span& span, const float* results) const {
    write<kDtype>(results);
    copy_out(problem, span);
  }

  // After any chunk that may be short.
  DEVICE void finish_results(const Problem&, const Span&) const {}

 protected:
  template <Dtype kDtype>
  DEVICE void write(const float* results) const {
    __syncwarp();
    UNROLL
    for (int block = 0; block < kBands; ++block) {
      PackedBlock packed;
      pack_block<kDtype>(packed, results + 8 * block);
      write(packed, block);
    }
  }

  DEVICE void clear_from(int count) const {
    NO_UNROLL
    for (int token = count + seat_.lane() / 2; token < kChunkTokens; token += kWarpLanes / 2)
      *reinterpret_cast<Chunk*>(tile_ + Square::offset(token, chunk())) = {};
    __syncwarp();
  }

  DEVICE void copy_out(const Problem& problem, const Span& span) const {
    __syncwarp();
    for_each_row(problem, problem.out, span, span.row, span.count,
                 [&](int offset, char* target, bool exists) {
                   const Chunk results = *reinterpret_cast<const Chunk*>(tile_ + offset);
                   if (exists) *reinterpret_cast<Chunk*>(target) = results;
                 });
  }

 private:
  static constexpr int kBlockBytes = kBandRows * kSlabRowBytes;

  // With zeros past the tokens and the tensor's channels, and so in all rows of M.
  DEVICE void start_loading(const Problem& problem, const Span& span, int row, int count) const {
    for_each_row(problem, problem.v, span, row, count, [&](int offset, const char* source, bool exists) {
      ptx::copy_async(ptx::shared_address(tile_) + offset, exists ? source : problem.v.data, exists);
    });
  }

  DEVICE int chunk() const { return 2 * seat_.band() + seat_.lane() % 2; }

  DEVICE uint32_t matrices(int block) const {
    const int lane = seat_.lane();
    const int offset = Square::offset(lane / 16 * 8 + lane % 8, 2 * seat_.band() + lane / 8 % 2);
    return ptx::shared_address(tile_) + offset + block * kBlockBytes;
  }

  DEVICE void write(const PackedBlock& packed, int block) const {
#if __CUDA_ARCH__ >= 900
    ptx::store_matrices_transposed(matrices(block), packed);
#else
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int offset = Square::offset(fragment::row(seat_.lane(), i / 2), 2 * seat_.band() + i % 2);
      reinterpret_cast<Chunk*>(tile_ + offset + block * kBlockBytes)->words[seat_.lane() % 4] =
          ptx::transpose_matrix(packed[i]);
    }
#endif
  }

  // Two lanes share a token's sector, and eight have every other row, which keeps them off one another's
  // banks.
  template <class Visit>
  DEVICE void for_each_row(const Problem& problem, const Rows& rows, const Span& span, int row, int tokens,
                           Visit visit) const {
    const int lane = seat_.lane(), first = lane / 16 * 8 + lane / 2 % 4 * 2 + lane / 8 % 2;
    const int channel = first_channel(span) + chunk() * kChunkChannels;
    const int count = channel < problem.value_dim ? tokens : 0, offset = Square::offset(first, chunk());
    char* address = rows.at(span.request, row + first, span.head) + 2 * channel;
    UNROLL
    for (int block = 0; block < kBands; ++block, address += kBandRows * rows.token_stride)
      visit(offset + block * kBlockBytes, address, first + block * kBandRows < count);
  }

  unsigned char* tile_;
  Seat seat_;
  int sheet_;  // among the span's
};

}  // namespace attngen::linear::chunks
