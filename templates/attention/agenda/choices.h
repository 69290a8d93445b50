// The ways in which a pass could run: each cutting of its tiles, with each division of the card.
#pragma once

#include "attention/agenda/params.h"

namespace attngen::agenda {

struct Choice {
  int blocks;
  float waves;
  int teams;  // of the rival
  bool is_beside_rival;
};

// There are kThreads of them.
struct Choices {
  static constexpr int kDivisions = kThreads / kCuttings;

  const PlannerParams& params;
  const Worker& worker;
  Loads loads;
  DecodeTime decoding;  // that could run beside this pass
  int free_results;

  // Division 0 gives each kernel the whole card in turn.
  HOST_DEVICE Choice operator[](int index) const {
    const Rival& rival = params.rival;
    const int division = index % kDivisions;
    const float waves = waves_of(index / kDivisions);
    if (division == 0) return {worker.blocks, waves, rival.most_teams, false};
    const int room = rival.team.quotient(rival.multiprocessors * rival.blocks_per_multiprocessor.value);
    const int teams = clamp(division * room / kDivisions, 1, rival.most_teams);
    const int left =
        rival.multiprocessors - rival.blocks_per_multiprocessor.ceiling(teams * rival.team.value);
    return {lesser(left >> worker.is_paired, worker.blocks), waves, teams, true};
  }

  // Infinite for what cannot be done.
  HOST_DEVICE float forecast(const Choice& choice) const {
    if (choice.is_beside_rival && !(decoding.exists() && choice.blocks > 0)) return INFINITY;
    if (choice.waves && (worker.most_parts == 1 || choice.waves * choice.blocks > free_results))
      return INFINITY;
    const Cutting cutting(loads, choice.blocks, choice.waves, worker.most_parts, params.keeps_parts);
    const float prefill_ns = cutting.steps(loads) * worker.step_ns;
    if (!decoding.exists()) return prefill_ns;
    const Rival& rival = params.rival;
    const float decode_ns =
        decoding.on(roughly_divide(choice.teams * rival.team.value, rival.blocks_per_multiprocessor.value));
    if (!choice.is_beside_rival) return one_after_the_other(prefill_ns, decode_ns);
    const float share = rival.is_relieved ? roughly_divide(choice.blocks, worker.blocks) : 1;
    // The busier decode keeps memory, the longer prefill waits for its keys.
    constexpr float kCrowding = .15f;
    const float busy = roughly_divide(decoding.of_memory, decode_ns), slowing = 1 + kCrowding * busy * busy;
    return side_by_side(slowing * prefill_ns, slowing * cutting.longest_ticket(loads) * worker.step_ns, share,
                        decode_ns);
  }
};

}  // namespace attngen::agenda
