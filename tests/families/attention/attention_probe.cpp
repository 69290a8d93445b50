// The attention kernels' index arithmetic, for tests on the host.
#include <algorithm>

#include "attention/decode/schedule.h"
#include "attention/parts/custom_mask.h"
#include "attention/prefill/hopper/key_map.h"
#include "attention/prefill/schedule.h"
#include "attention/prefill/sharing/plan.h"
#include "device/minifloat.h"
#include "device/ring.h"
#include "device/swizzled_tile.h"

using namespace attngen;
using namespace attngen::attention;

namespace {

Problem causal_problem(int batch, int kv_heads, const int32_t* kv_lens) {
  Problem problem{};
  problem.batch = batch;
  problem.kv_heads = kv_heads;
  problem.kv_lens = kv_lens;
  problem.kv_capacity = problem.kv_room = problem.window_left = kUnbounded;
  return problem;
}

Problem decode_problem(const int32_t* kv_len) {
  Problem problem = causal_problem(1, 1, kv_len);
  problem.q_tokens = 1;
  return problem;
}

decode::Schedule decode_schedule() {
  decode::Schedule schedule{};
  schedule.group = schedule.warps = Divisor::of(4);
  schedule.tile_rows = Divisor::of(16);
  schedule.decoded_tokens = 1;
  schedule.team = schedule.tiles_per_request = Divisor::of(1);
  return schedule;
}

void write(const decode::Segment& segment, int* out) {
  std::copy_n(std::begin({segment.first_round, segment.end_round, segment.parts, segment.part}), 4, out);
}

}  // namespace

extern "C" {

int quotient(int n, int divisor) { return Divisor::of(divisor).quotient(n); }

uint32_t encode(int bits, float x) { return bits == 8 ? E4m3::encode(x) : E2m1::encode(x); }

uint32_t encode_e5m2(float x) { return E5m2::encode(x); }

uint32_t pack_eight_e2m1(const float (&values)[8]) { return pack_e2m1(values); }

void fp8_widening(bool is_e5m2, bool to_fp16, Fp8Widening* widening) {
  const Dtype wide = to_fp16 ? Dtype::fp16 : Dtype::bf16;
  *widening = is_e5m2 ? E5m2::widening(wide) : E4m3::widening(wide);
}

float decode_minifloat(int bits, uint32_t code) {
  return bits == 8 ? E4m3::decode(code) : E2m1::decode(code);
}

uint64_t slots_below(int columns, int lane, int limit) {
  return columns == 128 ? fragment::slots_below<128>(lane, limit) : fragment::slots_below<176>(lane, limit);
}

uint32_t slots_of_bits(int lane, const uint32_t* words, int count, int first_key) {
  return slots_of_words<128>(lane, words, count, first_key);
}

uint32_t swizzled(int row, int chunk, int rows, int chunks) {
  using Buffer = SwizzledTile<80, 256>;
  return Buffer::advance(Buffer::offset(row, chunk), rows, chunks);
}

// The byte that TMA reads for a row of a box, counted from the tensor's base; -1 if it writes zeros.
int64_t tma_offset(uint64_t unit, int token_step, int head_step, int token, int count, int head, int row) {
  using namespace prefill::hopper;
  const KeyMap::Box box = KeyMap{{}, token_step, head_step}.box(token, count, head);
  if (box.row + row < 0 || box.row + row >= kRowExtent) return -1;
  const uint64_t token_stride = token_step * unit;
  return (box.row + row) * token_stride + box.inner * unit + box.rewind * rewind_stride(token_stride);
}

// Writes (first key, end, needs a mask) for each step of each part, and returns their number.
int walk(int q_len, int kv_len, int left, int right, int kept, int chunk, bool tree, int begin, int end,
         int width, int* out, int most_parts) {
  Problem problem{};
  problem.window_left = left;
  problem.window_right = right;
  problem.ring.kept = kept;
  problem.chunk = chunk ? Divisor::of(chunk) : Divisor{};
  problem.tree_mask.data = tree ? reinterpret_cast<char*>(out) : nullptr;
  problem.tree_words = 100;
  const KeyWalk whole = walk_keys<AnyConfig>(problem, {0, 0, q_len, q_len, 0, kv_len}, begin, end, width);
  int steps = 0;
  for (int part = 0, parts = prefill::parts_of(whole, most_parts); part < parts; ++part) {
    const KeyWalk keys = prefill::part_of(whole, part, parts, width);
    for (int step = 0; step < keys.steps; ++step, ++steps) {
      const KeySpan span = keys.span(step, width);
      out = std::copy_n(std::begin({span.first, span.end, int(keys.needs_mask(step))}), 3, out);
    }
  }
  return steps;
}

// Writes the first key, the end and the first clear key of a causal tile's walk, under a mask or a bias.
void walk_in_line(int q_len, int kv_len, int left, bool has_mask, int begin, int end, int width, int* out) {
  Problem problem{};
  problem.window_left = left;
  problem.mask.blocks.data = has_mask ? reinterpret_cast<char*>(out) : nullptr;
  problem.bias_is_aligned = !has_mask;
  const KeyWalk keys =
      prefill::walk_in_line<AnyConfig>(problem, {0, 0, q_len, q_len, 0, kv_len}, begin, end, width);
  std::copy_n(std::begin({keys.begin, keys.end, keys.span(keys.clear_begin, width).first}), 3, out);
}

int best_part_count(int tiles, int shortest, int longest, int blocks) {
  return prefill::best_part_count(tiles, {shortest, longest}, blocks);
}

int dealt_after(int ticket, int blocks) { return prefill::dealt_after(ticket, Divisor::of(blocks)); }

int decode_quota(int64_t total, int teams, int tile_cost) {
  return decode::quota_of(total, teams, tile_cost);
}

// Writes (sequence, KV head, head, token) for each row of each tile, and returns the number of tiles.
int prefill_rows(int batch, int tokens, int kv_heads, int packs, int packed, int tile_tokens, int cached_keys,
                 const int32_t* kv_lens, int* out) {
  Problem problem = causal_problem(batch, kv_heads, kv_lens);
  problem.q_tokens = tokens;
  const prefill::Schedule schedule{Divisor::of(packed), Divisor::of(tile_tokens),
                                   Divisor::of(packs),  Divisor::of(packs * kv_heads),
                                   cached_keys,         0};
  const int tiles = batch * schedule.packs.value * schedule.tiles_for(tokens);
  for (int index = 0; index < tiles; ++index) {
    const Tile tile = prefill::tile_in_order<AnyConfig>(
        problem, schedule, {0, batch * schedule.packs.value, schedule.tiles_for(tokens)}, index, 64);
    for (int row = 0; row < packed * tile_tokens; ++row) {
      const Query query = tile.query(row);
      out = std::copy_n(std::begin({tile.sequence.index, tile.kv_head, query.head, query.token}), 4, out);
    }
  }
  return tiles;
}

// Of ragged texts with 12 heads of 64. Writes (most tokens, sequences of a tile, tiles).
void plan_sharing(int batch, int tokens, int longest, int group, int* out) {
  Problem problem = causal_problem(batch, 12 / group, nullptr);
  problem.heads = 12, problem.q_tokens = problem.kv_tokens = tokens, problem.max_seqlen_q = longest;
  problem.cu_seqlens_q = problem.cu_seqlens_k = out;
  const prefill::sharing::Plan plan = prefill::sharing::plan_for(problem, 64, 132);
  std::copy_n(std::begin({plan.most_tokens, plan.sequences, plan.tiles}), 3, out);
}

// Writes the slot of each token, found a run at a time.
void ring_runs(int kept, int cycle, int first, int end, int* out) {
  const Ring ring{kept, cycle ? Divisor::of(cycle) : Divisor{}};
  while (first < end) {
    const int slot = ring.slot(first), run = ring.slots_in_a_row(slot, end - first);
    for (int i = 0; i < run; ++i) *out++ = slot + i;
    first += run;
  }
}

// Writes (first round, end round, parts, part) of the segment that a block takes of one request's only tile.
void balanced_segment(int32_t kv_len, int offset, int quota, int* out) {
  const Problem problem = decode_problem(&kv_len);
  const decode::Schedule schedule = decode_schedule();
  const decode::Request request = decode::request_at<AnyConfig>(problem, schedule, 0);
  write(decode::balanced_segment<AnyConfig>(problem, schedule, request, 0, 0, offset, quota), out);
}

// Likewise, for a tile with blocks of its own.
void own_segment(int32_t kv_len, int block, int blocks, bool is_invariant, bool is_clustered, int* out) {
  Problem problem = decode_problem(&kv_len);
  problem.batch_invariant = is_invariant;
  decode::Schedule schedule = decode_schedule();
  schedule.blocks_per_tile = Divisor::of(blocks);
  schedule.is_clustered = is_clustered;
  write(decode::own_segment<AnyConfig>(problem, schedule, sequence_at(problem, 0), block, 0), out);
}
}
