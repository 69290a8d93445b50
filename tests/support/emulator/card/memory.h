// Shared and global memory, and the checks on each access.
#pragma once

#include <cstdint>

#include "ordering.h"

namespace emulator {

// Bytes of shared memory.
struct Span {
  uint32_t address, bytes;
};

enum class Use : uint8_t { read, write, atomic, cp_async, tma_load, tma_store, wgmma };

void reset_memory();

// Checks the bounds and alignment, but not the order.
unsigned char* shared_bytes(Span span, uint32_t alignment = 1);

// An access that is over at once.
unsigned char* access_shared(Span span, Use use, uint32_t alignment);
void access_anywhere(const void* pointer, size_t bytes, Use use);

// An asynchronous access. Until it ends, any that conflicts with it fails.
unsigned char* begin_access(Span span, Use use, uint32_t alignment);
void end_access(Span span, Use use, int agent, Site site);

// Global memory that kernels may touch. A borrowed range lasts only for one call of the library.
enum class Tenure { borrowed, owned };
void allow_global(const void* owner, uintptr_t start, size_t bytes, Tenure tenure);
void forbid_global(const void* owner);
void note_argument();
void note_launch_end();
unsigned char* global_bytes(uintptr_t address, size_t bytes, uint32_t alignment);

}  // namespace emulator
