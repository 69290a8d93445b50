// A compiled kernel, and the card that one is wanted for.
#pragma once

#include <cstddef>

namespace attngen {

// An output of more channels would not fit a thread's registers, so a wider V is attended a slice at a time.
constexpr int kSliceChannels = 256;

enum class Backend { any, portable, hopper, blackwell };  // numbered as attngen_backend

// What a launcher needs from the tile table. Fields that a family has no use for are 0.
struct Tiles {
  int threads, shared_bytes, blocks_per_sm;
  int rows, keys;     // of one tile
  int dim_qk, dim_v;  // the compiled head size
  bool uses_tma, splits_keys;
};

struct Kernel {
  const char* name;  // also the name of its main entry point
  int index;         // among all kernels of the library
  Backend backend;
  int sm;
  Tiles tiles;
  const unsigned char* cubin;
};

extern const int kKernelCount;

struct Target {
  int sm;
  int multiprocessors;  // for a card described by its SM alone, the most that any such card has
  Backend backend;
  const char* card = nullptr;  // its type, as the driver names it; null for any card of the SM
};

}  // namespace attngen
