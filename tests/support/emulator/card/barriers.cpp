#include "barriers.h"

#include <map>

#include "../kernel/machine.h"
#include "memory.h"
#include "warps.h"

namespace emulator {
namespace {

constexpr int kNamedBarriers = 16, kMostCounted = (1 << 20) - 1;

struct NamedBarrier {
  int threads = 0, arrived_warps = 0;
  Votes votes{};
  Knowledge arriving;
  std::vector<std::pair<int, Votes*>> syncing;  // each warp, and where it wants the votes
  WaitList waiting;

  bool open_if_complete() {
    if (!arrived_warps || arrived_warps < (threads == kWholeBlock ? live_warps() : threads / kLanes))
      return false;
    for (const auto& [warp, result] : syncing) known_to[warp].learn(arriving), *result = votes;
    waiting.wake_all();
    *this = {};
    return true;
  }
};

NamedBarrier named_barriers[kNamedBarriers];
std::map<uint32_t, Mbarrier> mbarriers;
int registers_of[kMostWarps], spare_registers;
WaitList wanting_registers;

NamedBarrier& arrive_as_warp(int id, int threads) {
  if (id < 0 || id >= kNamedBarriers) fail("there is no barrier %d", id);
  if (threads != kWholeBlock && (threads <= 0 || threads % kLanes))
    fail("a barrier cannot count %d threads", threads);
  NamedBarrier& barrier = named_barriers[id];
  const auto counted = [](int count) { return count == kWholeBlock ? warp_count() * kLanes : count; };
  if (barrier.arrived_warps++ && counted(barrier.threads) != counted(threads))
    fail("barrier %d counts both %d and %d threads", id, counted(barrier.threads), counted(threads));
  barrier.threads = threads;
  release_to(barrier.arriving);
  return barrier;
}

int offset_of(uint32_t address) { return address - shared_address(dynamic_shared()); }

}  // namespace

void reset_barriers() {
  for (NamedBarrier& barrier : named_barriers) barrier = {};
  mbarriers.clear();
  for (int& registers : registers_of) registers = launch.registers;
  spare_registers = 0, wanting_registers = {};
}

void note_warp_exit() {
  if (NamedBarrier& barrier = named_barriers[0]; barrier.threads == kWholeBlock || !barrier.arrived_warps) {
    release_to(barrier.arriving);
    barrier.open_if_complete();
  }
}

Votes barrier_sync(int id, int threads, bool vote) {
  Votes own{vote, !vote};
  together("its warp, before a barrier,", kAllLanes, own, [&](Votes** all, uint32_t present) {
    NamedBarrier& barrier = arrive_as_warp(id, threads);
    for_each_lane(present, [&](int lane) {
      barrier.votes.ayes += all[lane]->ayes, barrier.votes.noes += all[lane]->noes;
    });
    barrier.syncing.push_back({own_warp(), &own});
    if (!barrier.open_if_complete()) {
      restate_wait(present, {"barrier", id});
      barrier.waiting.wait({"barrier", id});
    }
    for_each_lane(present, [&](int lane) { *all[lane] = own; });
  });
  return own;
}

void barrier_arrive(int id, int threads) {
  as_whole_warp("bar.arrive", [&] { arrive_as_warp(id, threads).open_if_complete(); });
}

void Mbarrier::arrive() {
  if (--missing_arrivals < 0)
    fail("an mbarrier gets more than its %d arrivals while it expects bytes", arrivals);
  count_bytes(0);
}

void Mbarrier::count_bytes(int bytes) {
  missing_bytes -= bytes;
  if (missing_arrivals || missing_bytes) return;
  ++phase, missing_arrivals = arrivals, completed = arriving;
  waiting.wake_all();
}

Mbarrier& mbarrier_at(uint32_t address) {
  access_shared({address, 8}, Use::read, 8);
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end()) fail("the mbarrier at byte %d is not initialised", offset_of(address));
  return found->second;
}

void mbarrier_init(uint32_t address, int arrivals) {
  if (arrivals < 1 || arrivals > kMostCounted) fail("an mbarrier cannot count %d arrivals", arrivals);
  access_shared({address, 8}, Use::write, 8);
  mbarriers[address] = {arrivals, arrivals};
}

void mbarrier_arrive(uint32_t address, int expected_bytes) {
  if (expected_bytes < 0 || expected_bytes > kMostCounted)
    fail("an mbarrier cannot expect %d bytes", expected_bytes);
  Mbarrier& barrier = mbarrier_at(address);
  release_to(barrier.arriving);
  barrier.missing_bytes += expected_bytes;
  barrier.arrive();
}

bool mbarrier_wait(uint32_t address, uint32_t parity) {
  Mbarrier& barrier = mbarrier_at(address);
  while (barrier.phase % 2 == parity % 2) barrier.waiting.wait({"the mbarrier at byte", offset_of(address)});
  acquire_from(barrier.completed);
  return true;
}

std::string describe_mbarriers() {
  std::string text;
  for (const auto& [address, barrier] : mbarriers) {
    if (barrier.waiting.is_empty()) continue;
    text += "\n  phase " + std::to_string(barrier.phase) + " of the mbarrier at byte " +
            std::to_string(offset_of(address)) + " lacks " + std::to_string(barrier.missing_arrivals) +
            " of " + std::to_string(barrier.arrivals) + " arrivals, and " +
            std::to_string(barrier.missing_bytes) + " bytes";
  }
  return text;
}

void set_registers(bool grows, int count) {
  as_whole_warp("setmaxnreg", [&] {
    int& own = registers_of[own_warp()];
    if (count < 24 || count > 256 || count % 8 || (grows ? count < own : count > own))
      fail("setmaxnreg cannot %s from %d registers to %d", grows ? "grow" : "shrink", own, count);
    while (spare_registers < count - own) {
      restate_wait(kAllLanes, {"registers to grow to", count});
      wanting_registers.wait({"registers to grow to", count});
    }
    spare_registers -= count - own, own = count;
    wanting_registers.wake_all();
  });
}

}  // namespace emulator
