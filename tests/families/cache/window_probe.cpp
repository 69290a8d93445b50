// The buffers kernel's index arithmetic, for tests on the host.
#include "cache/buffers/problem.h"

using namespace attngen::buffers;

extern "C" int64_t quotient(int64_t n, int64_t divisor) { return WideDivisor::of(divisor).quotient(n); }

extern "C" int64_t window_count(int64_t target, int64_t bytes) {
  return windows_of(bytes, target % kWindowBytes);
}

// Gives the window's offset, its size, and whether it is read as words.
extern "C" void window(int64_t target, int64_t source, int64_t bytes, int64_t index, int64_t* answer) {
  const Window window = Window::of(target, bytes, index);
  answer[0] = window.offset, answer[1] = window.bytes, answer[2] = window.is_made_of_words(source, bytes);
}
