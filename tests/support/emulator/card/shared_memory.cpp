#include <cstring>

#include "../kernel/machine.h"
#include "memory.h"
#include "settings.h"

namespace emulator {
namespace {

// The static variables come first, after what the card reserves.
constexpr uint32_t kStaticStart = 1024, kWindowBytes = 1 << 19;
constexpr const char* kUseNames[] = {"a read",     "a write",     "an atomic", "cp.async",
                                     "a TMA load", "a TMA store", "wgmma"};

struct Access {
  uint32_t time;
  Site site;
  uint8_t agent, bytes;  // a bit for each byte of the word
  Use use;
};

// Of one word. Two reads cannot stand for all, but which two are kept varies.
struct History {
  Access write, reads[2];
  Access pending;  // the latest asynchronous access to begin
  uint16_t pending_reads, pending_writes;
};

alignas(1024) unsigned char window[kWindowBytes];
History histories[kWindowBytes / 4];
unsigned char* statics;
uint32_t dynamic_start;

bool writes(Use use) { return use != Use::read && use != Use::tma_store && use != Use::wgmma; }

void report(const Access& earlier, const Access& now, uint32_t address, const char* problem) {
  if (launch.module->may_race(earlier.site) || launch.module->may_race(now.site)) return;
  const bool is_dynamic = address >= dynamic_start;
  fail("%s of byte %u of %s shared memory %s %s by warp %d at %s", kUseNames[int(now.use)],
       address - (is_dynamic ? dynamic_start : kStaticStart), is_dynamic ? "dynamic" : "static", problem,
       kUseNames[int(earlier.use)], earlier.agent % kMostWarps,
       launch.module->describe(earlier.site).c_str());
}

bool is_before(const Access& earlier, int warp) {
  return earlier.agent == warp || earlier.time <= known_to[warp].done[earlier.agent];
}

void check_order(const History& history, const Access& now, uint32_t address) {
  const auto require_before = [&](const Access& earlier) {
    if (earlier.bytes & now.bytes && !is_before(earlier, now.agent) &&
        !(earlier.use == Use::atomic && now.use == Use::atomic))
      report(earlier, now, address, "races with");
  };
  if (history.pending_writes || (history.pending_reads && writes(now.use)))
    report(history.pending, now, address, "does not wait for");
  const Access& write = history.write;
  require_before(write);
  if (writes(now.use)) {
    require_before(history.reads[0]), require_before(history.reads[1]);
  } else if (now.use != Use::read && write.use != Use::tma_load &&
             write.time > known_to[now.agent].fenced[write.agent]) {
    report(write, now, address, "lacks a fence_async_proxy after");
  }
}

void record(History& history, const Access& now) {
  if (writes(now.use)) {
    history.write = now;
  } else {
    const bool replaces_first = is_before(history.reads[0], now.agent);
    history.reads[replaces_first ? 0 : is_before(history.reads[1], now.agent) ? 1 : random_below(2)] = now;
  }
}

template <class Visit>
void for_each_word(Span span, Use use, int agent, Site site, Visit visit) {
  if (!settings.races) return;
  Access access{time_of[agent], site, uint8_t(agent), 0, use};
  for (uint32_t at = span.address, end = at + span.bytes; at < end; at = at / 4 * 4 + 4) {
    access.bytes = (end - at < 4 ? (1 << (end - at)) - 1 : 15) << at % 4 & 15;
    visit(histories[at / 4], access, at);
  }
}

}  // namespace

void reset_memory() {
  const size_t static_bytes = launch.module->static_shared_bytes;
  statics = launch.module->static_shared();
  dynamic_start = kStaticStart + (static_bytes + 1023) / 1024 * 1024;
  if (statics) std::memset(statics, 0xff, static_bytes);  // NaN in every format
  std::memset(dynamic_shared(), 0xff, launch.shared_bytes);
  std::memset(histories, 0, (dynamic_start + launch.shared_bytes + 3) / 4 * sizeof(History));
  for (Knowledge& knowledge : known_to) knowledge = {};
  for (uint32_t& time : time_of) time = 1;
}

unsigned char* dynamic_shared() { return window + dynamic_start; }

static bool is_static(const void* pointer) {
  return statics && uintptr_t(pointer) - uintptr_t(statics) < launch.module->static_shared_bytes;
}

bool is_shared(const void* pointer) {
  return uintptr_t(pointer) - uintptr_t(window) < kWindowBytes || is_static(pointer);
}

uint32_t shared_address(const void* pointer) {
  return uintptr_t(pointer) - (is_static(pointer) ? uintptr_t(statics) - kStaticStart : uintptr_t(window));
}

unsigned char* shared_bytes(Span span, uint32_t alignment) {
  const auto lies_in = [&](uint32_t start, uint64_t bytes) {
    return span.address >= start && uint64_t{span.address} + span.bytes <= start + bytes;
  };
  const int offset = span.address - dynamic_start;
  if (span.address & (alignment - 1))
    fail("byte %d of dynamic shared memory is misaligned for an access that needs %u", offset, alignment);
  if (lies_in(dynamic_start, launch.shared_bytes)) return window + span.address;
  if (lies_in(kStaticStart, launch.module->static_shared_bytes))
    return statics + (span.address - kStaticStart);
  fail("%u bytes at %d lie outside the launch's %u bytes of shared memory", span.bytes, offset,
       launch.shared_bytes);
}

unsigned char* access_shared(Span span, Use use, uint32_t alignment) {
  unsigned char* bytes = shared_bytes(span, alignment);
  for_each_word(span, use, own_warp(), launch.module->site(),
                [](History& history, const Access& now, uint32_t at) {
                  check_order(history, now, at);
                  record(history, now);
                });
  return bytes;
}

unsigned char* begin_access(Span span, Use use, uint32_t alignment) {
  unsigned char* bytes = shared_bytes(span, alignment);
  for_each_word(span, use, own_warp(), launch.module->site(),
                [](History& history, const Access& now, uint32_t at) {
                  check_order(history, now, at);
                  history.pending = now;
                  ++(writes(now.use) ? history.pending_writes : history.pending_reads);
                });
  if (writes(use)) std::memset(bytes, 0xff, span.bytes);
  return bytes;
}

void end_access(Span span, Use use, int agent, Site site) {
  for_each_word(span, use, agent, site, [](History& history, const Access& now, uint32_t) {
    --(writes(now.use) ? history.pending_writes : history.pending_reads);
    record(history, now);
  });
}

Words load_shared(uint32_t address, int bytes) {
  Words value{};
  std::memcpy(&value, access_shared({address, uint32_t(bytes)}, Use::read, bytes), bytes);
  return value;
}

void store_shared(uint32_t address, int bytes, Words value) {
  std::memcpy(access_shared({address, uint32_t(bytes)}, Use::write, bytes), &value, bytes);
}

void fence_async_proxy() {
  Knowledge& own = close_epoch();
  std::memcpy(own.fenced, own.done, sizeof own.done);
}

}  // namespace emulator
