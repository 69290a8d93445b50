// The beam search kernel's index arithmetic, for tests on the host.
#include "generation/beam_search/problem.h"

using namespace attngen;

extern "C" int newest_token_in(int cache_slot, int position, int kept, int cycle) {
  return beam_search::newest_token_in(cache_slot, position, {kept, cycle ? Divisor::of(cycle) : Divisor{}});
}
