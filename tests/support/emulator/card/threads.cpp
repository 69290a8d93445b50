#include "threads.h"

#include <sys/mman.h>
#include <csetjmp>
#include <cstdarg>
#include <cstdio>

#include "../kernel/machine.h"
#include "barriers.h"
#include "copies.h"
#include "memory.h"
#include "products.h"
#include "settings.h"
#include "warps.h"

extern "C" {
unsigned threadIdx[3], blockIdx[3], blockDim[3] = {1, 1, 1}, gridDim[3] = {1, 1, 1};
__attribute__((visibility("hidden"))) void switch_stacks(void** save, void* resume);
}

asm(R"(
  .pushsection .text
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr size_t kStackBytes = (128 << 10) + 320;  // the odd part spreads the stacks over the cache's sets
constexpr int kNoThread = -1;

struct Thread {
  void* stack_pointer;
  Reason reason;
  Site site;
};

char* const stacks = static_cast<char*>(mmap(nullptr, kMostThreads* kStackBytes, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
Thread threads[kMostThreads];
uint32_t live[kMostWarps], runnable[kMostWarps];
WaitList yielding;
void* scheduler;
std::jmp_buf on_failure;
std::string failure;
uint64_t random_state;

[[noreturn]] void run_thread() {
  launch.entry_point(launch.params);
  live[own_warp()] &= ~(1u << own_lane());
  note_lane_exit();
  if (!live[own_warp()]) note_warp_exit();
  suspend({"nothing"});
  __builtin_unreachable();
}

void start_threads() {
  for (int warp = 0; warp < kMostWarps; ++warp) live[warp] = runnable[warp] = 0;
  for (unsigned thread = 0; thread < launch.threads; ++thread) {
    // What switch_stacks pops: six registers, of which the null frame pointer ends Module::site's walk.
    void** frame = reinterpret_cast<void**>(stacks + (thread + 1) * kStackBytes) - 8;
    for (int i = 0; i < 8; ++i) frame[i] = i == 6 ? reinterpret_cast<void*>(run_thread) : nullptr;
    threads[thread].stack_pointer = frame;
    runnable[thread / kLanes] = live[thread / kLanes] |= 1u << thread % kLanes;
  }
  yielding = {};
}

int random_bit(uint32_t bits) {
  const int first = random_below(32);
  return (first + __builtin_ctzll((uint64_t{bits} << 32 | bits) >> first)) % 32;
}

// A warp gets as far ahead of the others as it can.
bool run_a_warp() {
  uint32_t ready = 0;
  for (int warp = 0; warp < warp_count(); ++warp) ready |= uint32_t(runnable[warp] != 0) << warp;
  if (!ready) return false;
  for (const int warp = random_bit(ready); runnable[warp];) {
    const int lane = random_bit(runnable[warp]);
    runnable[warp] &= ~(1u << lane);
    threadIdx[0] = thread_index = warp * kLanes + lane;
    switch_stacks(&scheduler, threads[thread_index].stack_pointer);
  }
  thread_index = kNoThread;
  return true;
}

std::string describe_waits() {
  const auto is_live = [](unsigned thread) { return live[thread / kLanes] >> thread % kLanes & 1; };
  std::string text;
  for (unsigned first = 0, end, lines = 0; first < launch.threads && lines < 24; first = end, ++lines) {
    const Thread& thread = threads[first];
    for (end = first + 1; end < launch.threads && is_live(end) == is_live(first); ++end)
      if (is_live(end) &&
          (threads[end].site != thread.site || threads[end].reason.number != thread.reason.number))
        break;
    text += "\n  threads " + std::to_string(first) + " to " + std::to_string(end - 1);
    if (!is_live(first)) {
      text += " have exited";
      continue;
    }
    text += std::string(" wait for ") + thread.reason.what;
    if (thread.reason.number >= 0) text += ' ' + std::to_string(thread.reason.number);
    text += " at " + launch.module->describe(thread.site);
  }
  return text;
}

void run_block() {
  reset_memory(), reset_warps(), reset_barriers(), reset_copies(), reset_products();
  start_threads();
  do {
    while (run_a_warp() || land_a_copy()) continue;
    yielding.wake_all();
  } while (run_a_warp());
  if (live_warps()) fail("deadlock%s%s", describe_waits().c_str(), describe_mbarriers().c_str());
  check_stores_at_exit(), check_products_at_exit();
}

}  // namespace

std::string run_grid() {
  static std::vector<unsigned> order;
  random_state = settings.seed;
  order.resize(launch.blocks);
  for (unsigned block = 0; block < launch.blocks; ++block) {
    order[block] = block;
    std::swap(order[block], order[random_below(block + 1)]);
  }
  gridDim[0] = launch.blocks, blockDim[0] = launch.threads, thread_index = kNoThread;
  if (setjmp(on_failure)) return failure;
  for (const unsigned block : order) blockIdx[0] = block, run_block();
  return "";
}

void fail(const char* format, ...) {
  static char text[1 << 14];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  failure = text + ("\n  in block " + std::to_string(blockIdx[0]));
  if (thread_index != kNoThread)
    failure +=
        ", thread " + std::to_string(thread_index) + " at " + launch.module->describe(launch.module->site());
  std::longjmp(on_failure, 1);
}

void unsupported(const char* instruction) { fail("the emulator cannot run %s", instruction); }

bool is_on_a_stack(uintptr_t address) { return address - uintptr_t(stacks) < kMostThreads * kStackBytes; }

uint32_t random_below(uint32_t limit) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return (random_state >> 32) * limit >> 32;
}

uint32_t live_lanes(int warp) { return live[warp]; }

int live_warps() {
  int count = 0;
  for (const uint32_t lanes : live) count += lanes != 0;
  return count;
}

void suspend(Reason reason) {
  Thread& thread = threads[thread_index];
  thread.reason = reason, thread.site = launch.module->site();
  switch_stacks(&thread.stack_pointer, scheduler);
}

void restate_wait(uint32_t lanes, Reason reason) {
  for_each_lane(lanes, [&](int lane) { threads[own_warp() * kLanes + lane].reason = reason; });
}

void wake(int warp, uint32_t lanes) { runnable[warp] |= lanes; }
void let_others_run() { yielding.wait({"its turn"}); }

}  // namespace emulator
