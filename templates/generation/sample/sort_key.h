// The order of a row's tokens: by logit, and among equals by lower id.
#pragma once

#include "indexer/topk/ordered_bits.h"

namespace attngen::sample {

// A logit's ordered bits above its inverted token. The greater key comes first, and no two are equal. So each
// filter, which keeps the first so many tokens, is a threshold: the least key that passes.
using SortKey = uint64_t;

constexpr SortKey kLowestFinite = SortKey{kLowestFiniteBits} << 32;

HOST_DEVICE SortKey sort_key_of_bits(OrderedBits logit, uint32_t token) {
  return SortKey{logit} << 32 | ~token;
}
HOST_DEVICE SortKey sort_key(float logit, uint32_t token) {
  return sort_key_of_bits(to_ordered(logit), token);
}
HOST_DEVICE uint32_t token_of(SortKey key) { return ~uint32_t(key); }
HOST_DEVICE float logit_of(SortKey key) { return from_ordered(key >> 32); }

// sort_key(logit, token) >= threshold, without making that key, and without a branch.
HOST_DEVICE bool reaches(float logit, uint32_t token, SortKey threshold) {
  return (logit > logit_of(threshold)) | ((logit == logit_of(threshold)) & (token <= token_of(threshold)));
}

}  // namespace attngen::sample
