// A compiled kernel, and the card that one is wanted for.
#pragma once

#include <cstddef>

namespace attngen {

// An output of more channels would not fit a thread's registers, so a wider V is attended a slice at a time.
constexpr int kSliceChannels = 256;

enum class Backend { any, portable, hopper, blackwell };  // numbered as attngen_backend

// What every launcher needs from the tile table. A family's own `tiles_of` gives the rest.
struct Tiles {
  int threads, shared_bytes, blocks_per_sm;
  int dim_qk, dim_v;  // the compiled head size, or 0
};

struct Kernel {
  const char* name;  // also the name of its main entry point
  int index;         // among all kernels of the library
  Backend backend;
  int sm;
  const Tiles& tiles;
  const unsigned char* cubin;
};

extern const int kKernelCount;

class Context;

constexpr int kLargestCluster = 8;  // that every whole card from SM90 on can launch

// The choice of kernels must follow from `sm` and `backend` alone, so that a plan holds for every card of an
// SM. Grids and workspaces may follow the rest.
struct Target {
  int sm;
  int multiprocessors;  // that the call may use
  Backend backend;
  const char* card = nullptr;           // its type, as the driver names it; null for any card of the SM
  int cluster_limit = kLargestCluster;  // see driver::largest_cluster
  Context* partition = nullptr;         // set if the context has only a part of the card
};

}  // namespace attngen
