// What a kernel's thread asks of the emulated card. Addresses of 32 bits are in shared memory.
#pragma once

#include <cstdint>

namespace emulator {

// The registers that an instruction names in one pair of braces.
struct Words {
  uint32_t at[4];
};

struct Coordinates {
  int at[5];
};

enum class Format { f16, bf16, e4m3, e5m2, s8 };
enum class Shuffle { idx, up, down, bfly };

// Memory
unsigned char* dynamic_shared();
uint32_t shared_address(const void* pointer);
bool is_shared(const void* pointer);
Words load_shared(uint32_t address, int bytes);
void store_shared(uint32_t address, int bytes, Words value);
Words load_global(uint64_t address, int bytes);
void store_global(uint64_t address, int bytes, Words value);
void note_atomic(void* pointer, int bytes);

// Warps
struct LaneValues {
  uint64_t at[32];
  uint32_t lanes;  // that took part
};
uint64_t shuffle(Shuffle mode, uint32_t lanes, uint64_t value, int operand, int width);
void gather_lanes(const char* instruction, uint32_t lanes, uint64_t value, LaneValues& all);
uint32_t ballot(uint32_t lanes, bool vote);
void sync_warp(uint32_t lanes);
bool elect(uint32_t lanes);
void let_others_run();

// Barriers
struct Votes {
  int ayes, noes;
};
constexpr int kWholeBlock = -1;
Votes barrier_sync(int id, int threads = kWholeBlock, bool vote = false);
void barrier_arrive(int id, int threads);
void mbarrier_init(uint32_t barrier, int arrivals);
void mbarrier_arrive(uint32_t barrier, int expected_bytes = 0);
bool mbarrier_wait(uint32_t barrier, uint32_t parity);
void fence_async_proxy();
void wait_for_previous_kernel();
void set_registers(bool grows, int count);

// Asynchronous copies
void copy_async(uint32_t destination, uint64_t source, int bytes, int read_bytes = -1);
void commit_copies();
void wait_for_copies(int pending_groups);
void arrive_after_copies(uint32_t barrier, bool is_counted);
void tma_load(uint32_t destination, uint64_t map, int rank, Coordinates at, uint32_t barrier);
void tma_store(uint64_t map, int rank, Coordinates at, uint32_t source);
void bulk_load(uint32_t destination, uint64_t source, int bytes, uint32_t barrier);
void bulk_store(uint64_t destination, uint32_t source, int bytes);
void bulk_add(uint64_t destination, uint32_t source, int bytes);  // of floats
void commit_stores();
void wait_for_stores(int pending_groups);

// Matrices
Words load_matrices(int count, bool transposes, uint32_t address);
void store_matrices(int count, bool transposes, uint32_t address, Words value);
uint32_t transpose_matrix(uint32_t value);
Words mma(Format format, Words a, Words b, Words c);

struct WgmmaA {
  WgmmaA(uint64_t its_descriptor) : descriptor(its_descriptor), is_shared(true) {}
  WgmmaA(uint32_t a, uint32_t b, uint32_t c, uint32_t d) : registers{a, b, c, d} {}

  Words registers{};
  uint64_t descriptor = 0;
  bool is_shared = false;
};
// `options` are the last operands: the signs of A and B, whether a shared A is transposed, and whether B is.
void wgmma(Format format, int columns, void* d, WgmmaA a, uint64_t b, bool accumulates, Words options);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending_groups);

[[noreturn]] void unsupported(const char* instruction);

}  // namespace emulator
