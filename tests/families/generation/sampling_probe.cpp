// The sampling kernels' integer arithmetic, for tests on the host.
#include "generation/decoder/inspect.h"
#include "generation/sample/philox.h"
#include "generation/sample/sort_key.h"

using namespace attngen;

extern "C" uint32_t random_word(uint64_t key, uint64_t low, uint64_t high, int index) {
  return sample::philox(key, low, high).words[index];
}

extern "C" uint64_t rank(float logit, uint32_t token) { return sample::sort_key(logit, token); }

extern "C" int reaches(float logit, uint32_t token, uint64_t threshold) {
  return sample::reaches(logit, token, threshold);
}

extern "C" int ends_with_word(const int32_t* packed, int width, const int32_t* history, int length) {
  return decoder::WordLists{packed, 0, width, width}.any_ends(0, history, length);
}

extern "C" int has_bad_word(const int32_t* packed, int width, int vocab) {
  decoder::Finding finding;
  decoder::inspect_words({packed, 0, width, width}, 0, vocab, Demand::bad_word_ends, Demand::bad_word_tokens,
                         {0, 1}, finding);
  return bool(finding);
}
