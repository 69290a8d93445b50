// Which keys of a step a row may see, as a bit for each of the lane's slots.
#pragma once

#include "attention/parts/band.cuh"
#include "attention/parts/custom_mask.h"
#include "attention/parts/sorted_lists.h"

namespace attngen::attention {

template <class Config, int kKeys>
class Visibility {
 public:
  using Bits = fragment::SlotBits<kKeys>;

  DEVICE Visibility(const Band<Config, kKeys>& band, int half, int position, KeySpan span)
      : band_(band), problem_(band.problem), half_(half), position_(position), span_(span) {}

  DEVICE Bits slots(bool reads_custom_mask) const {
    if constexpr (Config::kFollowsSortedLists) return listed();
    const KeySpan reach = reach_of<Config>(problem_, position_);
    Bits slots = ~below(greater(reach.first, 0));
    if constexpr (Config::kRing != Option::off) slots |= below(kept());
    slots &= below(lesser(reach.end, span_.end));
    if constexpr (Config::kTreeMask != Option::off) {
      if (band_.in_tree()) slots = (slots & below(band_.tile.sequence.prefix())) | drafts(reach.first);
    }
    if (enabled(Config::kKeyRanges, problem_.key_ranges.data) && span_.end > 0) {
      const KeySpan range = key_range(problem_, band_.tile.sequence, band_.query(half_).token);
      slots |= band_.between(span_, range.first, lesser(range.end, span_.end));
    }
    if (enabled(Config::kCustomMask, problem_.mask.blocks.data) && reads_custom_mask && slots)
      slots &= custom();
    return slots;
  }

 private:
  DEVICE int kept() const { return Config::kRing != Option::off ? problem_.ring.kept : 0; }
  DEVICE Bits below(int key) const { return band_.below(span_, key); }

  DEVICE Bits listed() const {
    if (span_.end == 0) return 0;
    const KeySpan reach =
        listed_reach(problem_, band_.tile.sequence, band_.query(half_).token, band_.tile.kv_head);
    return band_.between(span_, reach.first, reach.end);
  }

  // Trees are small: the loop is rolled to keep kernels small too.
  DEVICE Bits drafts(int earliest) const {
    const int prefix = band_.tile.sequence.prefix();
    if (enabled(Config::kChunks, problem_.chunk.value) && position_ < 0) return 0;
    const Ancestors path = band_.ancestors(half_);
    Bits slots = 0,
         rest = band_.between(span_, prefix, lesser(prefix + band_.query(half_).token + 1, span_.end));
    NO_UNROLL
    for (; rest; rest &= rest - 1) {
      const int slot = __ffsll(rest) - 1, draft = band_.key_of(span_, slot) - prefix;
      const int there = prefix + path.count_before(draft);
      if (path.has(draft) && (there >= earliest || greater(there, 0) < kept())) slots |= Bits{1} << slot;
    }
    return slots;
  }

  DEVICE Bits custom() const {
    const CustomMask& mask = problem_.mask;
    const Query query = band_.query(half_);
    const int sequence = band_.tile.sequence.index, size = mask.block_keys.value;
    const Block* blocks =
        mask.blocks.row<Block>(sequence, query.head, mask.block_tokens.quotient(query.token));
    if (!blocks) return 0;
    const int last = lesser(mask.block_keys.quotient(span_.first + kKeys - 1), mask.blocks.columns - 1);
    Bits shown = 0, by_bits = 0;
    NO_UNROLL
    for (int block = mask.block_keys.quotient(span_.first); block <= last; ++block) {
      const Bits slots = band_.between(span_, block * size, block * size + lesser(size, kUnbounded));
      shown |= blocks[block] == Block::visible ? slots : 0;
      by_bits |= blocks[block] == Block::by_bits ? slots : 0;
    }
    if (!by_bits || !mask.bits.data) return shown;
    const uint32_t* words = mask.bits.row<uint32_t>(sequence, query.head, query.token);
    return words
               ? shown | (by_bits & slots_of_words<kKeys>(ptx::lane(), words, mask.bits.columns, span_.first))
               : shown;
  }

  const Band<Config, kKeys>& band_;
  const Problem& problem_;
  int half_, position_;
  KeySpan span_;
};

}  // namespace attngen::attention
