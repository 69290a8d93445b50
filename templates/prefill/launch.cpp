#include "prefill/launch.h"

#include <limits>
#include <numeric>

#include "attention/dispatch_key.h"
#include "common/swizzled_tile.h"
#include "generated/keys.h"
#include "host/driver.h"
#include "host/error.h"
#include "prefill/params.h"

namespace attngen::prefill {
namespace {

// Each half of an H100's 50 MB keeps its own copy, and Q and the output pass through too.
constexpr int kL2BudgetBytes = 16 << 20;

// The copy engine moves 8-bit channels in pairs, so that both widths share one layout.
int two_byte_units(const Problem& problem, int channels) {
  return is_8_bit(problem.dtype) ? channels / 2 : channels;
}

const Kernel& kernel_for(const Problem& problem, const Target& target) {
  Key key = attention::dispatch_key<Key>(problem);
  key.sage = attention::has_sage_scales(problem);
  return require_kernel(key, target);
}

TensorMap query_map(const Problem& problem, const Schedule& schedule) {
  const Rows& q = problem.q;
  return driver::tensor_map(
      {q.data,
       4,
       {uint64_t(two_byte_units(problem, problem.head_dim.qk)), uint64_t(problem.heads),
        uint64_t(problem.q_tokens), uint64_t(problem.cu_seqlens_q ? 1 : problem.batch)},
       {uint64_t(q.head_stride), uint64_t(q.token_stride), uint64_t(q.outer_stride)},
       {kSlabChannels, uint32_t(schedule.packed_heads.value), uint32_t(schedule.tile_tokens.value), 1}});
}

hopper::KeyMap key_map(const Problem& problem, const char* name, Rows rows, int channels, int box) {
  // With no keys every box is out of bounds, but the map still needs an address on the device.
  if (problem.kv_tokens == 0) rows = {problem.q.data, 0, 0, 0};
  const uint64_t token_stride = rows.token_stride, head_stride = rows.head_stride;
  const uint64_t unit = greater<uint64_t>(std::gcd(token_stride, head_stride), 16);
  const uint64_t units = (problem.kv_tokens * token_stride + (problem.kv_heads - 1) * head_stride) / unit + 1;
  require(units <= std::numeric_limits<int>::max() && token_stride < hopper::rewind_stride(0), name,
          ": a token stride of ", token_stride, " bytes with a head stride of ", head_stride,
          " bytes is too far apart for TMA; pass a contiguous tensor");
  const driver::TensorMapShape shape{
      rows.data,
      5,
      {uint64_t(two_byte_units(problem, channels)), hopper::kRowExtent, units, uint64_t(problem.kv_outer),
       hopper::kRowExtent + 1},
      {token_stride, unit, uint64_t(rows.outer_stride), hopper::rewind_stride(token_stride)},
      {kSlabChannels, uint32_t(box), 1, 1, 1}};
  return {driver::tensor_map(shape), int(token_stride / unit), int(head_stride / unit)};
}

hopper::Params hopper_params(const Problem& problem, const Schedule& schedule, const Kernel& kernel) {
  const Tiles& tiles = kernel.tiles;
  hopper::Params params{query_map(problem, schedule), {}, {}, problem, schedule};
  if (tiles.uses_tma) {
    params.k = key_map(problem, "k", problem.k, problem.head_dim.qk, tiles.keys);
    const bool transposed = is_8_bit(problem.dtype) && kernel.backend == Backend::hopper;
    params.v = key_map(problem, "v", problem.v, problem.head_dim.v,
                       transposed ? hopper::keys_of_a_piece(tiles.keys, tiles.dim_v) : tiles.keys);
  }
  return params;
}

}  // namespace

Launch::Launch(const Problem& problem, const Target& target, int decoded_tokens)
    : kernel_(kernel_for(problem, target)) {
  const Tiles& tiles = kernel_.tiles;
  const int group = problem.heads / problem.kv_heads, packed = std::gcd(group, tiles.rows);
  schedule_.packed_heads = Divisor::of(packed);
  schedule_.tile_tokens = Divisor::of(tiles.rows / packed);
  schedule_.packs_per_kv_head = Divisor::of(group / packed);
  schedule_.packs = Divisor::of(problem.heads / packed);
  schedule_.cached_keys =
      kL2BudgetBytes / (2 * two_byte_units(problem, problem.head_dim.qk + problem.head_dim.v));
  schedule_.decoded_tokens = decoded_tokens;

  // Each ragged sequence but one may add a partial tile.
  const int64_t tiles_of_all_tokens = ceil_div(problem.q_tokens, schedule_.tile_tokens.value);
  most_tiles_ = schedule_.packs.value * (problem.cu_seqlens_q ? tiles_of_all_tokens + problem.batch - 1
                                                              : tiles_of_all_tokens * problem.batch);
}

void Launch::run(const Problem& slice, const Call& call) const {
  const Tiles& tiles = kernel_.tiles;
  const int64_t blocks = lesser<int64_t>(most_tiles_, call.target.multiprocessors * tiles.blocks_per_sm);
  Schedule schedule = schedule_;
  if (blocks < most_tiles_) schedule.tickets = static_cast<uint32_t*>(call.workspace);
  const auto launch = [&](const auto& params) {
    if (schedule.tickets) driver::zero_words(schedule.tickets, 1, call);
    driver::launch(kernel_, {unsigned(blocks), tiles.threads, tiles.shared_bytes}, &params, call);
  };
  if (kernel_.backend != Backend::portable) {
    launch(hopper_params(slice, schedule, kernel_));
  } else {
    launch(portable::Params{slice, schedule});
  }
}

}  // namespace attngen::prefill
