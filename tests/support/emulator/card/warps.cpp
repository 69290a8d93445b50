#include "warps.h"

#include <cstring>

#include "../kernel/machine.h"

namespace emulator {
namespace {

struct Meeting {
  uint32_t waiting;
  const char* instructions[kLanes];
  uint32_t masks[kLanes];
  void* operands[kLanes];
};

Meeting meetings[kMostWarps];

}  // namespace

void reset_warps() {
  for (Meeting& meeting : meetings) meeting.waiting = 0;
}

// Those that wait for this lane look again.
void note_lane_exit() {
  uint32_t& waiting = meetings[own_warp()].waiting;
  for_each_lane(waiting, [&](int lane) { meetings[own_warp()].operands[lane] = nullptr; });
  wake(own_warp(), waiting);
  waiting = 0;
}

uint32_t meet(const char* instruction, uint32_t lanes, void* own, void* (&operands)[kLanes]) {
  Meeting& meeting = meetings[own_warp()];
  const int lane = own_lane();
  if (!(lanes >> lane & 1)) fail("the mask %08x of %s leaves out the lane itself", lanes, instruction);
  do {
    meeting.instructions[lane] = instruction, meeting.masks[lane] = lanes, meeting.operands[lane] = own;
    meeting.waiting |= 1u << lane;
    const uint32_t present = lanes & live_lanes(own_warp());
    bool is_complete = (meeting.waiting & present) == present;
    for_each_lane(is_complete ? present : 0, [&](int other) {
      const char* theirs = meeting.instructions[other];
      is_complete &=
          meeting.masks[other] == lanes && (theirs == instruction || !std::strcmp(theirs, instruction));
    });
    if (is_complete) {
      meeting.waiting &= ~present;
      std::memcpy(operands, meeting.operands, sizeof operands);
      return present;
    }
    suspend({instruction});
  } while (!meeting.operands[lane]);
  return 0;
}

uint64_t shuffle(Shuffle mode, uint32_t lanes, uint64_t value, int operand, int width) {
  const int lane = own_lane(), first = lane & -width, distance = operand % 32u;
  const int source = mode == Shuffle::idx    ? first + (operand & (width - 1))
                     : mode == Shuffle::up   ? lane - distance
                     : mode == Shuffle::down ? lane + distance
                                             : lane ^ distance;
  const bool is_inside = source < first + width && (source >= first || mode == Shuffle::bfly);
  struct Operands {
    uint64_t value, result;
    int source;
  } own{value, 0, is_inside ? source : lane};
  constexpr const char* kNames[] = {"__shfl_sync", "__shfl_up_sync", "__shfl_down_sync", "__shfl_xor_sync"};
  together(kNames[int(mode)], lanes, own, [](Operands** all, uint32_t present) {
    for_each_lane(present, [&](int to) {
      all[to]->result = present >> all[to]->source & 1 ? all[all[to]->source]->value : ~uint64_t{0};
    });
  });
  return own.result;
}

void gather_lanes(const char* instruction, uint32_t lanes, uint64_t value, LaneValues& own) {
  own.at[own_lane()] = value;
  together(instruction, lanes, own, [](LaneValues** all, uint32_t present) {
    LaneValues gathered{{}, present};
    for_each_lane(present, [&](int lane) { gathered.at[lane] = all[lane]->at[lane]; });
    for_each_lane(present, [&](int lane) { *all[lane] = gathered; });
  });
}

static uint32_t vote_in(const char* instruction, uint32_t lanes, uint32_t own) {
  together(instruction, lanes, own, [](uint32_t** all, uint32_t present) {
    uint32_t votes = 0;
    for_each_lane(present, [&](int lane) { votes |= *all[lane] << lane; });
    for_each_lane(present, [&](int lane) { *all[lane] = votes; });
  });
  return own;
}

uint32_t ballot(uint32_t lanes, bool vote) { return vote_in("a warp's vote", lanes, vote); }
void sync_warp(uint32_t lanes) { vote_in("__syncwarp", lanes, false); }
bool elect(uint32_t lanes) { return own_lane() == __builtin_ctz(vote_in("elect.sync", lanes, true)); }

}  // namespace emulator
