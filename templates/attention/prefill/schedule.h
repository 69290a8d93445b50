// How a prefill call is cut into tiles, and the order in which persistent blocks take them.
#pragma once

#include "attention/prefill/agenda.h"
#include "attention/prefill/spans.h"

namespace attngen::prefill {

using attention::Problem;
using attention::Tile;

struct Schedule {
  Divisor packed_heads;  // the heads of one tile; it divides the GQA ratio
  Divisor tile_tokens;   // as many as fit; a few rows may stay empty
  Divisor packs_per_kv_head;
  Divisor packs;       // of all heads
  int cached_keys;     // how many keys, with their values, should stay in L2 at once
  int decoded_tokens;  // ragged requests of up to this many tokens are left to another kernel
  Divisor blocks;
  int ticket_count;        // one for each part of each tile; an upper bound if the call is ragged
  uint32_t* tickets;       // a counter that starts at 0; null if tickets are dealt back and forth
  bool has_plain_output;   // in the type of the queries, and Params has its map
  bool has_softmax_ends;   // sinks, an LSE or stats
  bool goes_by_head;       // and only then by sequence, so that the batch shares each read of a head's bias
  bool has_short_offsets;  // every row of K and of V lies within 2^32 chunks of 16 bytes
  Parts parts;
  float* carried;  // null unless the keys are summed in spans
  Agenda* agenda;  // if set, it has the tickets and the parts
  bool is_late;    // the agenda's second launch, whose blocks take the places that the decode kernel's leave

  HOST_DEVICE int tile_rows() const { return tile_tokens.value * packed_heads.value; }
  HOST_DEVICE int tiles_for(int tokens) const {
    return tokens > decoded_tokens ? tile_tokens.ceiling(tokens) : 0;
  }
};

// The next ticket of the block that has this one, if they are dealt back and forth.
HOST_DEVICE int dealt_after(int ticket, Divisor blocks) {
  return ticket + 2 * (blocks.value - blocks.remainder(ticket)) - 1;
}

struct TilePlace {
  int strip, tile;
};

// Strips are taken a section at a time, so that its K and V stay in L2. Within a section the last tiles go
// first: under a causal mask they are the longest. The section that is not full comes first, so that the end
// is even.
HOST_DEVICE TilePlace place_in_order(uint32_t index, uint32_t strips, uint32_t tiles, uint32_t section) {
  const uint32_t odd_strips = strips % section;
  uint32_t first_strip = 0, width = odd_strips;
  if (index >= odd_strips * tiles) {
    width = section;
    first_strip = odd_strips + (index - odd_strips * tiles) / (section * tiles) * section;
  }
  index -= first_strip * tiles;
  return {int(first_strip + index % width), int(tiles - 1 - index / width)};
}

// As walk_keys, but the steps keep in line with the blocks of a mask or of Sage's scales, or with the chunks
// of a bias, as far as the keys that this takes in are in use.
template <class Config>
HOST_DEVICE attention::KeyWalk walk_in_line(const Problem& problem, const attention::Sequence& sequence,
                                            int token_begin, int token_end, int width,
                                            attention::KeySpan ranges = {attention::kUnbounded, 0}) {
  constexpr int kChunkKeys = 8, kScaleKeys = 64;
  const bool has_mask = enabled(Config::kCustomMask, problem.mask.blocks.data);
  const bool has_bias = Config::kBias != Option::off && problem.bias_is_aligned;
  if (has_mask || has_bias || (Config::kSage != Option::off && problem.k_token_scales.data)) {
    const auto first_seen = [&](int token) {
      return greater(attention::reach_of<Config>(problem, sequence.prefix() + token).first, 0);
    };
    const uint32_t first = lesser(first_seen(token_begin), ranges.first);
    const int excess = has_mask   ? first % width
                       : has_bias ? first % kChunkKeys
                                  : (sequence.kv_first + first) % kScaleKeys;
    ranges.first = lesser(ranges.first, greater(int(first) - excess, first_seen(0)));
  }
  return attention::walk_keys<Config>(problem, sequence, token_begin, token_end, width, ranges);
}

// The tile with this index among those of the strips. Its scales are yet to be read.
template <class Config>
HOST_DEVICE Tile tile_in_order(const Problem& problem, const Schedule& schedule, Strips strips, int index,
                               int keys_per_step) {
  const int keys = attention::rough_key_count(problem, schedule.packs.quotient(strips.first));
  const int kv_heads =
      clamp<int>(uint32_t(schedule.cached_keys) / keys, 1, schedule.packs_per_kv_head.quotient(strips.count));
  const TilePlace place =
      place_in_order(index, strips.count, strips.tiles, kv_heads * schedule.packs_per_kv_head.value);
  int strip = strips.first + place.strip;
  if (Config::kBias != Option::off && schedule.goes_by_head && !schedule.agenda) {
    const Divisor inner = schedule.packs_per_kv_head;
    const uint32_t batch = problem.batch, outer = inner.quotient(strip);
    strip = outer % batch * schedule.packs.value + outer / batch * inner.value + inner.remainder(strip);
  }
  const int pack = schedule.packs.remainder(strip), token = place.tile * schedule.tile_tokens.value;

  Tile tile{};
  const int sequence = schedule.packs.quotient(strip);
  if (!attention::find_usual_sequence(problem, sequence, tile.sequence))
    tile.sequence = attention::sequence_at(problem, sequence);
  tile.kv_head = schedule.packs_per_kv_head.quotient(pack);
  tile.first_head = pack * schedule.packed_heads.value;
  tile.first_row = token * schedule.packed_heads.value;
  tile.packed_heads = schedule.packed_heads;
  tile.keys =
      walk_in_line<Config>(problem, tile.sequence, token, token + schedule.tile_tokens.value, keys_per_step);
  tile.sequence.q_rows = lesser(tile.sequence.q_rows, token + schedule.tile_tokens.value);
  return tile;
}

}  // namespace attngen::prefill
