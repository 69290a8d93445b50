#pragma once

#include "attention/parts/tile.h"
#include "device/fragment.h"
#include "device/ptx/warp.cuh"

namespace attngen::attention {

// One draft token's row of a tree mask.
struct Ancestors {
  const uint32_t* bits;
  uint32_t forced;  // into every word

  // A row without its own bit is no draft's, but a prompt's beside them, and is causal.
  DEVICE static Ancestors of(const uint32_t* bits, int draft) {
    return {bits, (bits[draft / 32] >> draft % 32 & 1) - 1};
  }

  DEVICE uint32_t word(int index) const { return bits[index] | forced; }
  DEVICE bool has(int draft) const { return word(draft / 32) >> draft % 32 & 1; }
  DEVICE int count_before(int draft) const {
    int count = __popc(word(draft / 32) & ((1u << draft % 32) - 1));
    NO_UNROLL
    for (int index = 0; index < draft / 32; ++index) count += __popc(word(index));
    return count;
  }
  // The bits from `draft` on. Negative drafts are the prefix, which is on every path.
  DEVICE uint32_t thirty_two_from(int draft, int words) const {
    const auto at = [&](int index) { return index < 0 ? ~0u : index < words ? word(index) : 0; };
    return __funnelshift_r(at(draft >> 5), at((draft >> 5) + 1), draft & 31);
  }
};

// Sixteen rows of a tile against kKeys keys, as one lane sees them. All is worked out when it is asked for,
// to spare the main loop's registers.
template <class Config, int kKeys>
struct Band {
  static constexpr int kSlots = kKeys / 4;
  using Bits = fragment::SlotBits<kKeys>;

  const Problem& problem;
  const Tile& tile;
  int first_row;

  // Rows past the sequence stand in for its last one; their results are dropped.
  DEVICE Query query(int half) const {
    const Query query = tile.query(first_row + fragment::row(ptx::lane(), half));
    return {lesser(query.token, tile.sequence.q_len - 1), query.head};
  }
  DEVICE bool in_tree() const { return Config::kTreeMask != Option::off && is_tree(problem, tile.sequence); }
  DEVICE Ancestors ancestors(int half) const {
    const Query draft = query(half);
    return Ancestors::of(reinterpret_cast<const uint32_t*>(tile.address(problem.tree_mask, draft)),
                         draft.token);
  }
  DEVICE int position(int half) const {
    const int token = query(half).token;
    return tile.sequence.prefix() + (in_tree() ? ancestors(half).count_before(token) : token);
  }

  DEVICE static int key_of(KeySpan span, int slot) {
    return span.first + fragment::column(ptx::lane(), slot);
  }
  DEVICE static Bits below(KeySpan span, int key) {
    return fragment::slots_below<kKeys>(ptx::lane(), key - span.first);
  }
  DEVICE static Bits between(KeySpan span, int begin, int end) {
    return below(span, end) & ~below(span, begin);
  }
};

}  // namespace attngen::attention
