// The gradients of a dense bias, a distance bias and ALiBi's slopes are sums of dS. Every sum belongs to one
// block, which computes dS anew for all that it adds up, so the order never changes.
#pragma once

#include "attention/backward/biases/tile.cuh"
#include "attention/backward/results.cuh"
#include "device/ptx/dependent_launch.cuh"

namespace attngen::backward::biases {

// What a block adds up.
struct Region {
  Span requests, heads, query_tiles, key_tiles;
  int query_stride = 1;
};

// A block has one tile of the bias, and all that shares it by broadcasting.
class DenseSums {
 public:
  DEVICE explicit DenseSums(const Problem& problem) : problem_(problem) {
    int index = blockIdx.x;
    const auto take = [&](int size, int count, int all) {
      const int own = index % count;
      index /= count;
      return size == 1 ? Span{0, all} : Span{own, own + 1};
    };
    region.key_tiles = take(problem.bias_keys, ceil_div(problem.bias_keys, kSquare), kUnbounded / kSquare);
    region.query_tiles =
        take(problem.bias_tokens, ceil_div(problem.bias_tokens, kSquare), kUnbounded / kSquare);
    region.heads = take(problem.bias_heads, problem.bias_heads, problem.forward.heads);
    region.requests = take(problem.bias_sequences, problem.bias_sequences, problem.forward.batch);
  }

  template <Dtype kDtype>
  DEVICE void write(const Fragment& sums, Storage& storage) const {
    share(sums, storage);
    const int first_token = region.query_tiles.first * kSquare, first_key = region.key_tiles.first * kSquare;
    const int rows = lesser(problem_.bias_tokens - first_token, kSquare);
    const int columns = lesser(problem_.bias_keys - first_key, kSquare);
    const int summed_rows = problem_.bias_tokens == 1 ? kSquare : 1;
    const int summed_columns = problem_.bias_keys == 1 ? kSquare : 1;
    NO_UNROLL
    for (int i = threadIdx.x; i < rows * kSquare; i += blockDim.x) {
      const int row = i / kSquare, column = i % kSquare;
      if (column >= columns) continue;
      float sum = 0;
      NO_UNROLL
      for (int r = row; r < row + summed_rows; ++r) {
        NO_UNROLL
        for (int c = column; c < column + summed_columns; ++c) sum += storage.ds[r][c];
      }
      char* start = problem_.grad_bias.at(region.requests.first, first_token + row, region.heads.first);
      if (problem_.forward.bias_is_fp32) {
        reinterpret_cast<float*>(start)[first_key + column] = sum;
      } else {
        reinterpret_cast<uint16_t*>(start)[first_key + column] = ptx::pack<kDtype>(sum, 0);
      }
    }
  }

  Region region;

 private:
  const Problem& problem_;
};

// A block has a share of one head of a request, and a row of the workspace. A thread takes one diagonal of
// each tile, on which the distance is the same.
class DiagonalSums {
 public:
  DEVICE explicit DiagonalSums(const BiasParams& params) : distances_(params.distances()), params_(params) {
    const int heads = params.problem.forward.heads, share = blockIdx.x % params.shares;
    const int head = blockIdx.x / params.shares % heads, request = blockIdx.x / params.shares / heads;
    region = {{request, request + 1},
              {head, head + 1},
              {share, kUnbounded / kSquare},
              {0, kUnbounded / kSquare},
              params.shares};
  }

  DEVICE void clear() const {
    for (int column = threadIdx.x; column < distances_; column += blockDim.x) own_row()[column] = 0;
  }

  DEVICE void add(const Fragment& ds, Storage& storage, const Item& item, int first_key) {
    share(ds, storage);
    const int diagonal = int(threadIdx.x) - kSquare;
    float sum = 0;
    for (int row = greater(-diagonal, 0); row < kSquare - greater(diagonal, 0); ++row)
      sum += storage.ds[row][row + diagonal];
    const int ahead = first_key + diagonal - item.sequence.prefix() - item.first, reach = distances_ / 2;
    slope_ = fmaf(-fabsf(float(ahead)), sum, slope_);
    if (ahead <= -reach) {
      far_behind_ += sum;
    } else if (ahead >= reach) {
      far_ahead_ += sum;
    } else {
      own_row(varying_zero(first_key))[reach + ahead] += sum;
    }
  }

  DEVICE void write(Storage& storage) const {
    const float slope = sum_over_block(slope_, storage.of_warps);
    const float far_behind = sum_over_block(far_behind_, storage.of_warps);
    const float far_ahead = sum_over_block(far_ahead_, storage.of_warps);
    if (threadIdx.x != 0) return;
    own_row()[distances_] = slope;
    if (distances_) own_row()[0] += far_behind, own_row()[distances_ - 1] += far_ahead;
  }

  Region region;

 private:
  DEVICE float* own_row(int unhoisted = 0) const {
    return params_.diagonals + int64_t{blockIdx.x + unhoisted} * (distances_ + 1);
  }

  int distances_;
  const BiasParams& params_;
  float slope_ = 0, far_behind_ = 0, far_ahead_ = 0;
};

// `visit` gets each item, and the first key of each of its tiles.
template <class Visit>
DEVICE void for_each_tile(const BiasParams& params, const Region& region, Visit visit) {
  NO_UNROLL
  for (int request = region.requests.first; request < region.requests.end; ++request) {
    const Sequence& sequence = params.schedule.requests[request].sequence;
    const int tiles = sequence.kv_len ? lesser(region.query_tiles.end, ceil_div(sequence.q_len, kSquare)) : 0;
    NO_UNROLL
    for (int head = region.heads.first; head < region.heads.end; ++head) {
      NO_UNROLL
      for (int tile = region.query_tiles.first; tile < tiles; tile += region.query_stride) {
        const Item item = square::item_of(params, request, head, tile);
        const int end = lesser(region.key_tiles.end * kSquare, item.end);
        NO_UNROLL
        for (int key = greater(region.key_tiles.first, item.begin / kSquare) * kSquare; key < end;
             key += kSquare)
          visit(item, key);
      }
    }
  }
}

// One loop serves both kinds of sum, since dS takes much code.
template <class Config>
DEVICE void run(const BiasParams& params) {
  ptx::follow_previous_kernel();
  auto& storage = ptx::shared_storage<Storage>();
  const bool sums_diagonals = params.sums_diagonals;
  DiagonalSums diagonals(params);
  if (sums_diagonals) diagonals.clear();
  const Region region = sums_diagonals ? diagonals.region : DenseSums(params.problem).region;
  Fragment sums = {};
  for_each_tile(params, region, [&](const Item& item, int first_key) {
    with_ds<Config>(params, storage, item, first_key, [&](const Fragment& ds) {
      if (sums_diagonals) return diagonals.add(ds, storage, item, first_key);
      UNROLL
      for (int i = 0; i < kSquare / 2; ++i) sums[i] += ds[i];
    });
  });
  if (sums_diagonals) {
    diagonals.write(storage);
  } else {
    DenseSums(params.problem).write<Config::kDtype>(sums, storage);
  }
}

// A warp for each column of the table and each slope adds up the blocks' rows.
DEVICE void sum_shares(const BiasParams& params) {
  ptx::follow_previous_kernel();
  const FloatTable &table = params.problem.grad_distance_bias, &slopes = params.problem.grad_slopes;
  const int heads = params.problem.forward.heads, distances = params.distances();
  const int index = blockIdx.x * kHelperWarps + threadIdx.x / 32, head = index % heads,
            column = index / heads;
  const int slope_row = column - distances;
  if (slope_row >= slopes.rows) return;
  const bool has_one_request = slope_row >= 0 && slopes.rows > 1;
  const int first = has_one_request ? slope_row : 0,
            requests = has_one_request ? 1 : params.problem.forward.batch;
  float sum = 0;
  for (int i = ptx::lane(); i < requests * params.shares; i += 32) {
    const int64_t block =
        (int64_t{first + i / params.shares} * heads + head) * params.shares + i % params.shares;
    sum += params.diagonals[block * (distances + 1) + lesser(column, distances)];
  }
  sum = ptx::reduce_lanes<32>(sum, [](float a, float b) { return a + b; });
  if (ptx::lane() != 0) return;
  (slope_row < 0 ? table.data[head * table.row_stride + column]
                 : slopes.data[slope_row * slopes.row_stride + head]) = sum;
}

}  // namespace attngen::backward::biases
