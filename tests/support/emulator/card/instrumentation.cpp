// Answers the calls that g++'s sanitizers put before a kernel's plain loads and stores.
#include "../kernel/machine.h"
#include "memory.h"

namespace emulator {

void access_anywhere(const void* pointer, size_t bytes, Use use) {
  if (is_on_a_stack(uintptr_t(pointer))) return;
  if (is_shared(pointer)) {
    access_shared({shared_address(pointer), uint32_t(bytes)}, use, 1);
  } else {
    global_bytes(uintptr_t(pointer), bytes, 1);
  }
}

void note_atomic(void* pointer, int bytes) { access_anywhere(pointer, bytes, Use::atomic); }

extern "C" {

#define EMULATOR_ACCESSES(bytes)                                                         \
  void __tsan_read##bytes(void* pointer) { access_anywhere(pointer, bytes, Use::read); } \
  void __tsan_write##bytes(void* pointer) { access_anywhere(pointer, bytes, Use::write); }
EMULATOR_ACCESSES(1)
EMULATOR_ACCESSES(2)
EMULATOR_ACCESSES(4)
EMULATOR_ACCESSES(8)
EMULATOR_ACCESSES(16)

void __tsan_read_range(void* pointer, size_t bytes) { access_anywhere(pointer, bytes, Use::read); }
void __tsan_write_range(void* pointer, size_t bytes) { access_anywhere(pointer, bytes, Use::write); }
void __tsan_init() {}

struct TypeMismatch {
  const char* file;
  uint32_t line, column;
  const void* type;
  uint8_t log_alignment;
};

void __ubsan_handle_type_mismatch_v1(const TypeMismatch* mismatch, void* pointer) {
  fail("address %p is misaligned for an access that needs %d", pointer, 1 << mismatch->log_alignment);
}

void __ubsan_handle_divrem_overflow() { fail("an integer is divided by zero"); }

}  // extern "C"
}  // namespace emulator
