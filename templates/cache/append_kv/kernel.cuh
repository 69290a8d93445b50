// Normalises heads, rotates Q and K, quantises K and V, and writes the cache. Warps never wait for one
// another.
#pragma once

#include "cache/append_kv/group.cuh"
#include "cache/append_kv/norm.cuh"
#include "cache/append_kv/rotation.cuh"
#include "cache/append_kv/token.cuh"
#include "device/ptx/dependent_launch.cuh"

namespace attngen::append_kv {

// Of a token's queries, those that are in these groups.
DEVICE void fill_queries_with_nan(const Problem& problem, const Token& token, int first_group,
                                  int end_group) {
  constexpr uint32_t kNans = 0x7fff7fff;  // in either dtype
  const Transfer& queries = problem.transfers[kQueries];
  const int heads_per_group = queries.heads_per_pass * (kPasses / problem.spans);
  NO_UNROLL
  for (int head = first_group * heads_per_group; head < lesser(end_group * heads_per_group, queries.heads);
       ++head) {
    Chunk* chunks = reinterpret_cast<Chunk*>(queries.destination.at(token.outer, token.inner, head));
    NO_UNROLL
    for (int chunk = ptx::lane(); chunk < queries.chunks.value; chunk += kWarpLanes)
      chunks[chunk] = {{kNans, kNans, kNans, kNans}};
  }
}

// One group:  destination = quantise(RoPE(source) / scale)
template <Dtype kDtype, int kSpans>
DEVICE void rotate_and_store(const Transfer& transfer, const Rope& rope, const Token& token,
                             const Rotation<kDtype>& kept, Group<kDtype, kSpans> (&spans)[kSpans],
                             const Slot& destination) {
  if (transfer.rotates && !rope.interleaved) Exchange<kSpans>::publish(spans);
  UNROLL
  for (int span = 0; span < kSpans; ++span) {
    if (transfer.rotates) {
      Rotation<kDtype> rotation = kept;
      if (kSpans > 1) rotation.load(rope, token, spans[span].chunk_index());
      rotation.apply(rope, spans[span].chunks, span);
    }
    spans[span].store(destination, token.sequence);
  }
}

template <Dtype kDtype, int kSpans, bool kTakesNorms = false>
DEVICE void transfer_groups(const Problem& problem) {
  const int warp = blockIdx.x * kWarps + threadIdx.x / kWarpLanes;
  const int row = problem.warps_per_token.quotient(warp);
  if (row >= problem.rows) return;
  const int outer = problem.tokens.quotient(row), inner = problem.tokens.remainder(row);
  const int first_group = problem.warps_per_token.remainder(warp) * problem.groups_per_warp;
  const int end_group = lesser(first_group + problem.groups_per_warp, problem.groups);

  Group<kDtype, kSpans> spans[kSpans];
  const auto load = [&](int index) {
    UNROLL
    for (int span = 0; span < kSpans; ++span) spans[span].load(problem, outer, inner, index, span);
  };

  // The first loads are in flight while the token's sequence, slot and angles are looked up.
  load(first_group);
  const Token token = find_token(problem, outer, inner);
  if (!token.is_real) return;
  if (problem.kv_lens_out && inner + first_group + ptx::lane() == 0)
    problem.kv_lens_out[outer] = token.length;
  const Slot slot = find_slot(problem, token);
  if (token.is_bad || slot.is_bad()) return fill_queries_with_nan(problem, token, first_group, end_group);
  // Q and K come first, and have one head size. Registers hold the angles of only one span.
  Rotation<kDtype> kept;
  if (kSpans == 1 && spans[0].transfer().rotates) kept.load(problem.rope, token, spans[0].chunk_index());

  NO_UNROLL
  for (int index = first_group;;) {
    const Transfer& transfer = spans[0].transfer();
    const Slot destination = transfer.is_cached ? slot : Slot{outer, inner};
    if (!destination.exists()) return;
    if (kTakesNorms && transfer.norm.eps != 0) Normalization<kDtype, kSpans>::apply(transfer.norm, spans);
    rotate_and_store(transfer, problem.rope, token, kept, spans, destination);
    if (++index == end_group) return;
    load(index);
  }
}

template <Dtype kDtype, bool kTakesNorms>
DEVICE void run(const Problem& problem) {
  ptx::let_next_kernel_start();  // which must wait before it writes anything, or reads what this one writes
  if (problem.spans == 1) return transfer_groups<kDtype, 1, kTakesNorms>(problem);
  transfer_groups<kDtype, kWideSpans, kTakesNorms>(problem);
}

}  // namespace attngen::append_kv
