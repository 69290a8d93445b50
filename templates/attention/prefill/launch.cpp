#include "attention/prefill/launch.h"

#include <limits>
#include <numeric>

#include "attention/dispatch_key.h"
#include "attention/prefill/tensor_maps.h"
#include "host/driver.h"

namespace attngen::prefill {
namespace {

int64_t keys_of_all_heads(const Problem& problem) {
  return int64_t{problem.batch} * problem.kv_heads * problem.kv_capacity;
}

// How many keys to keep in L2 at once. Each half of an H100's 50 MB holds its own copy, and Q and the output
// pass through too. Half of what fits is quicker, unless heads are so wide that a section would have too few
// tiles. A call that fits is taken whole, so that its tiles stay sorted by length.
int cached_keys(const Problem& problem) {
  constexpr int kMostBytes = 16 << 20, kWidestUsualKey = 512;
  const int key_bytes = 2 * two_byte_units(problem, problem.head_dim.qk + problem.head_dim.v);
  const int most = kMostBytes / key_bytes;
  return keys_of_all_heads(problem) <= most || key_bytes > kWidestUsualKey ? most : most / 2;
}

// A pair of blocks counts as one.
int resident_blocks(const Tiles& tiles, const Target& target) {
  return greater(target.multiprocessors * tiles.blocks_per_sm / tile_blocks(tiles), 1);
}

// Combining knows nothing of Sage's scales.
bool may_split(const Problem& problem, const Tiles& tiles) {
  return tiles.splits_keys && !problem.batch_invariant && !attention::has_sage_scales(problem);
}

// Clearing the counter takes about a microsecond. A short call whose tiles come sorted by length does
// without.
bool is_evenly_dealt(const Problem& problem, const Schedule& schedule, int64_t tickets, int64_t blocks) {
  constexpr int kMostWaves = 4;
  const bool lengths_vary = problem.batch > 1 && (problem.cu_seqlens_q || problem.cu_seqlens_k ||
                                                  problem.kv_lens || problem.q_lens || problem.kv_starts);
  return tickets <= kMostWaves * blocks && !lengths_vary && !problem.mask.blocks.data &&
         !problem.key_ranges.data && keys_of_all_heads(problem) <= schedule.cached_keys;
}

// Heads that divide the tile leave no row empty. But short requests of a ratio such as 7 take far fewer tiles
// with the whole group in each.
int packed_heads_for(const Problem& problem, const Kernel& kernel) {
  constexpr int kDraftTokens = 4;
  const int rows = tiles_of(kernel).rows, group = problem.heads / problem.kv_heads,
            box_rows = query_box_rows(tiles_of(kernel)), even = std::gcd(group, box_rows);
  // A tile skips only what is hidden from all of its heads.
  if (problem.mask.blocks.head_stride && problem.max_seqlen_q >= rows && !problem.batch_invariant) return 1;
  if (even == group || group > rows || box_rows < rows || problem.batch_invariant ||
      kernel.backend == Backend::blackwell || key_of(problem).skip_softmax)
    return even;
  // Beside the longest, a step's chunks may be short and have long prefixes.
  const bool has_other_chunks = problem.page_table.data && problem.cu_seqlens_q &&
                                problem.q_tokens - problem.max_seqlen_q > kDraftTokens * (problem.batch - 1);
  if (has_other_chunks && rows % group <= rows / 32) return group;
  const auto tiles = [&](int packed) {
    return int64_t{group / packed} * ceil_div(problem.max_seqlen_q, rows / packed);
  };
  return 10 * tiles(group) <= 9 * tiles(even) ? group : even;
}

// Whether the usual tiles would straddle the blocks of a mask, and tiles of half their size would not.
bool has_fine_mask(const Problem& problem) {
  constexpr int kFine = 64;
  const attention::CustomMask& mask = problem.mask;
  if (!mask.blocks.data || mask.bits.data) return false;
  const int heads = mask.blocks.head_stride ? 1 : std::gcd(problem.heads / problem.kv_heads, kFine);
  const int64_t rows = int64_t{mask.block_tokens.value} * heads;
  const auto fits = [&](int side) { return rows % side == 0 && mask.block_keys.value % side == 0; };
  return fits(kFine) && !fits(2 * kFine);
}

// Those of the first and the last tile of the longest possible request.
StepRange step_range(const Problem& problem, int tile_tokens, int width) {
  const int q_len = problem.max_seqlen_q;
  const attention::Sequence longest{0, 0, q_len, q_len, 0, problem.kv_capacity};
  const auto steps = [&](int token) {
    return attention::walk_keys<attention::AnyConfig>(problem, longest, token, token + tile_tokens, width)
        .steps;
  };
  if (const attention::KeyBlocks& blocks = problem.key_blocks; blocks.lists.data) {
    const int listed =
        greater(ceil_div(lesser(blocks.length * blocks.size.value, problem.kv_capacity), width), 1);
    return {listed, listed};
  }
  const int first = steps(0), last = steps((q_len - 1) / tile_tokens * tile_tokens);
  return {lesser(first, last), greater(first, last)};
}

}  // namespace

Key key_of(const Problem& problem) {
  Key key = attention::dispatch_key<Key>(problem);
  key.sage = attention::has_sage_scales(problem);
  key.dropout = problem.dropout != 0;
  return key;
}

const Kernel& kernel_for(const Problem& problem, const Target& target) {
  Key key = key_of(problem);
  key.fine_mask = has_fine_mask(problem);
  const Kernel* fine = key.fine_mask ? find_kernel(key, target) : nullptr;
  return fine ? *fine : require_kernel(key_of(problem), target);
}

bool can_split_keys(const Problem& problem, const Target& target) {
  const Kernel* kernel = find_kernel(key_of(problem), target);
  return kernel && may_split(problem, tiles_of(*kernel));
}

Launch::Launch(const Problem& problem, const Kernel& kernel, const Target& target, int decoded_tokens)
    : kernel_(kernel) {
  const Tiles& tiles = tiles_of(kernel_);
  const int group = problem.heads / problem.kv_heads, packed = packed_heads_for(problem, kernel_);
  schedule_.packed_heads = Divisor::of(packed);
  schedule_.tile_tokens = Divisor::of(tiles.rows / packed);
  schedule_.packs_per_kv_head = Divisor::of(group / packed);
  schedule_.packs = Divisor::of(problem.heads / packed);
  schedule_.cached_keys = cached_keys(problem);
  schedule_.decoded_tokens = decoded_tokens;
  schedule_.goes_by_head = !problem.cu_seqlens_q && problem.bias.head_stride && !problem.bias.sequence_stride;

  // Each ragged sequence but one may add a partial tile.
  const int64_t tiles_of_all_tokens = ceil_div(problem.q_tokens, schedule_.tile_tokens.value);
  most_tiles_ =
      schedule_.packs.value * (problem.cu_seqlens_q ? tiles_of_all_tokens + greater(problem.batch - 1, 0)
                                                    : tiles_of_all_tokens * problem.batch);

  const int blocks = resident_blocks(tiles, target);
  if (may_split(problem, tiles)) {
    const StepRange steps = step_range(problem, schedule_.tile_tokens.value, tiles.keys);
    parts_ = best_part_count(most_tiles_, steps, blocks);
    most_parts_ = clamp(steps.longest / kFewestPartSteps, 1, kMostParts);
  }
  most_blocks_ = lesser<int64_t>(most_tiles_ * most_parts_, blocks);
  if (problem.dtype == Dtype::fp16 && kernel_.backend != Backend::blackwell &&
      problem.kv_capacity > kSpanSteps * tiles.keys)
    carried_floats_ = tiles.rows / 16 * tile_blocks(tiles) * carried_floats(tiles.dim_v / tile_blocks(tiles));
  carried_bytes_ = lesser<int64_t>(most_tiles_ * parts_, blocks) * carried_floats_ * sizeof(float);
  if (parts_ == 1) {
    if (tiles.shares_tiles) sharing_ = sharing::plan_for(problem, tiles.dim_qk, target.multiprocessors);
    return;
  }
  layout_.splits = 16;
  layout_.results = round_up<size_t>(layout_.splits + most_tiles_ * sizeof(SplitTile), 128);
  layout_.end =
      layout_.results + most_tiles_ * parts_ * part_result_floats(tiles.rows, tiles.dim_v) * sizeof(float);
}

void Launch::launch(const Schedule& schedule, const Problem& problem, const Call& call) const {
  const Tiles& tiles = tiles_of(kernel_);
  const driver::Launch shape{unsigned(schedule.blocks.value * tile_blocks(tiles)),
                             tiles.threads,
                             tiles.shared_bytes,
                             "",
                             /*overlaps_previous=*/schedule.agenda != nullptr,
                             unsigned(tile_blocks(tiles))};
  const auto launch = [&](const auto& params) {
    // A ragged call may turn out not to have some tiles, which the combine kernel must know.
    const bool clears_splits = schedule.parts.splits && problem.cu_seqlens_q;
    if (!schedule.agenda)
      driver::zero_words(static_cast<char*>(call.workspace) + carried_bytes_,
                         clears_splits ? layout_.results / sizeof(uint32_t) : !!schedule.tickets, call);
    driver::launch(kernel_, shape, &params, call);
  };
  if (kernel_.backend != Backend::portable) {
    launch(hopper_params(problem, schedule, kernel_));
  } else {
    launch(portable::Params{problem, schedule});
  }
}

void Launch::run(const Problem& slice, const Call& call) const {
  if (!sharing_.takes_every_request) run_own_tiles(slice, call);
  if (sharing_.most_tokens) run_shared_tiles(slice, call);
}

// Its blocks take the places that those of the longer requests leave.
void Launch::run_shared_tiles(const Problem& problem, const Call& call) const {
  const sharing::Params params{problem, sharing_};
  const unsigned blocks = lesser(sharing_.tiles, sharing::kBlocksPerSm * call.target.multiprocessors);
  driver::launch(kernel_,
                 {blocks, 32 * sharing::kWarps, sharing::kSharedBytes, "_shared",
                  /*overlaps_previous=*/!sharing_.takes_every_request},
                 &params, call);
}

void Launch::run_own_tiles(const Problem& slice, const Call& call) const {
  const Tiles& tiles = tiles_of(kernel_);
  const int parts = call.workspace_bytes >= workspace_bytes() ? parts_ : 1;
  const int64_t tickets = most_tiles_ * parts;
  const int64_t blocks = lesser<int64_t>(tickets, most_blocks_);
  char* const workspace = static_cast<char*>(call.workspace) + carried_bytes_;

  Schedule schedule = schedule_;
  schedule.decoded_tokens = greater(schedule.decoded_tokens, sharing_.most_tokens);
  if (blocks < tickets && (parts > 1 || !is_evenly_dealt(slice, schedule, tickets, blocks)))
    schedule.tickets = reinterpret_cast<uint32_t*>(workspace);
  if (carried_bytes_) schedule.carried = static_cast<float*>(call.workspace);
  schedule.blocks = Divisor::of(int(blocks));
  schedule.ticket_count = lesser<int64_t>(tickets, std::numeric_limits<int>::max() / 2);
  if (parts > 1)
    schedule.parts = {Divisor::of(parts), reinterpret_cast<SplitTile*>(workspace + layout_.splits),
                      reinterpret_cast<float*>(workspace + layout_.results), false};
  launch(schedule, slice, call);
  if (parts == 1) return;
  const CombineParams combined{schedule.parts.splits, slice};
  const unsigned combining = most_tiles_ * tiles.rows * (tiles.dim_v / 8) / kCombineThreads;
  driver::launch(kernel_, {combining, kCombineThreads, 0, "_combine", /*overlaps_previous=*/true}, &combined,
                 call);
}

void Launch::follow(const Following& following, const Problem& problem, const Call& call) const {
  Schedule schedule = schedule_;
  schedule.agenda = following.agenda;
  schedule.tickets = &following.agenda->next_tickets[following.slice];
  schedule.is_late = following.is_late;
  schedule.blocks = Divisor::of(most_blocks_);
  schedule.parts.are_kept = following.keeps_parts;
  if (carried_floats_) schedule.carried = following.carried;
  launch(schedule, problem, call);
}

}  // namespace attngen::prefill
