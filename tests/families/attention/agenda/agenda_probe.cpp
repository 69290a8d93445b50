// The planner and the kernels for shared prefixes, run on the CPU.
#include "block_on_cpu.h"
// clang-format off
#include "attention/agenda/planner.cuh"
#include "attention/shared/find.cuh"
#include "attention/shared/gather.cuh"
// clang-format on

using namespace attngen;
using attention::AnyConfig;
using attention::Problem;

namespace {

constexpr int kRows = 128, kStepKeys = 128, kDecodedRows = 32;

// As in test_planner.py.
struct Setting {
  int batch, kv_heads, group, window, multiprocessors, passes, staged_rows, keeps_parts, takes_all;
};

Problem causal_problem(int batch, const int32_t* cu_seqlens_q, const int32_t* kv_lens) {
  Problem problem{};
  problem.batch = batch;
  problem.cu_seqlens_q = cu_seqlens_q, problem.kv_lens = kv_lens;
  problem.q_tokens = cu_seqlens_q[batch];
  problem.kv_room = problem.window_left = attention::kUnbounded;
  return problem;
}

// Shared memory starts with junk.
template <class Kernel, class Params>
void run_block(int block, int threads, const Params& params) {
  static typename Kernel::Storage storage;
  std::memset(&storage, 0xa5, sizeof storage);
  block_on_cpu::run(block, threads, [&] { Kernel(params, storage).run(); });
}

// With an H100's rates at head size 128, for an FP8 cache if there is staging.
agenda::PlannerParams planner_params(const Setting& setting, const Problem& problem, int* teams) {
  const int count = setting.multiprocessors, heads = setting.kv_heads, decoded = kDecodedRows / setting.group;
  const agenda::Worker worker{
      Divisor::of(kRows / setting.group), Divisor::of(kStepKeys), 1, count, prefill::kMostParts, 1650};
  agenda::PlannerParams params{};
  params.workers[0] = params.workers[1] = worker;
  params.workers[0].step_ns *= setting.passes ? 1.6f : 1;
  params.staging = {setting.passes, setting.staged_rows, 39, 15000.f * count, bool(setting.takes_all)};
  params.decoded_tokens = decoded;
  params.keeps_parts = setting.keeps_parts;
  params.most_results = 4 * count, params.result_floats = 1;
  params.lengths = agenda::Lengths::of(problem);
  params.kv_heads = heads;
  params.rival = {teams,          params.lengths,
                  nullptr,        decoded,
                  setting.group,  Divisor::of(kDecodedRows),
                  Divisor::of(1), Divisor::of(1),
                  count,          count,
                  11.f * heads,   2500.f * heads,
                  .17f * heads,   true};
  params.problem = problem;
  return params;
}

}  // namespace

extern "C" {

// Writes a row for each ticket that has work, as test_planner.py names them, and gives their number.
// `summary` gets the rival's teams, the count of split tiles, and each pass's blocks.
int plan(const Setting* setting, const int32_t* cu_seqlens_q, const int32_t* kv_lens, char* key_ranges,
         int* summary, int* out) {
  Problem problem = causal_problem(setting->batch, cu_seqlens_q, kv_lens);
  problem.kv_heads = setting->kv_heads;
  problem.window_left = setting->window;
  problem.key_ranges = {key_ranges, 0, 2 * sizeof(int32_t), 0};
  agenda::PlannerParams params = planner_params(*setting, problem, &summary[0]);
  std::vector<std::vector<prefill::Job>> memory(1 + setting->passes,
                                                std::vector<prefill::Job>(1 + setting->batch));
  for (size_t pass = 0; pass < memory.size(); ++pass)
    params.agendas[pass] = reinterpret_cast<prefill::Agenda*>(memory[pass].data());
  params.split_count = &summary[1];
  run_block<agenda::Planner>(0, greater(round_up(setting->batch, 32), agenda::kThreads), params);

  const prefill::Schedule schedule{Divisor::of(setting->group), params.workers[0].tile_tokens, Divisor::of(1),
                                   Divisor::of(setting->kv_heads), 16384};
  int rows = 0;
  for (int pass = 0; pass <= setting->passes; ++pass) {
    prefill::Agenda& agenda = *params.agendas[pass];
    summary[2 + pass] = agenda.blocks;
    for (int ticket = 0, index = 0; ticket < agenda.tickets; ++ticket) {
      while (ticket >= agenda.job(index).end_ticket) ++index;
      const prefill::Job& job = agenda.job(index);
      const prefill::Cut cut = job.cut_of(ticket);
      const attention::Tile tile =
          prefill::tile_in_order<AnyConfig>(problem, schedule, job.strips, cut.tile, kStepKeys);
      const int parts = prefill::parts_of(tile.keys, cut.most_parts);
      if (cut.part >= parts) continue;
      const attention::KeyWalk keys = prefill::part_of(tile.keys, cut.part, parts, kStepKeys);
      const int split = cut.split < 0 ? -1 : agenda.splits - params.splits + cut.split;
      const int result = cut.split < 0 ? -1 : agenda.results - params.results + cut.result;
      for (const int value : {pass, tile.sequence.index, tile.kv_head, tile.query(0).token, keys.begin,
                              lesser(keys.begin + keys.steps * kStepKeys, keys.end), split, result,
                              job.staged.origin(tile.kv_head)})
        *out++ = value;
      ++rows;
    }
  }
  return rows;
}

void find(int batch, int width, int page_size, const int32_t* table, const int32_t* kv_lens,
          int32_t* claims) {
  const shared::FindParams params{{table, width}, kv_lens, batch, width, Divisor::of(page_size), claims, 2};
  for (int block = 0; block < batch; ++block) run_block<shared::Finder>(block, round_up(batch, 32), params);
}

// A token's query is 16 bytes, and a tile has eight tokens.
void gather(int batch, int width, const int32_t* table, const int32_t* cu_seqlens_q, const int32_t* kv_lens,
            const int32_t* claims, char* q, int most_strip_tiles, shared::Member* members,
            shared::Origin* origins, int32_t* group_offsets, int32_t* group_keys, char* gathered) {
  Problem problem = causal_problem(batch, cu_seqlens_q, kv_lens);
  problem.heads = 1;
  problem.q = {q, 0, 16, 0};
  problem.page_table = {table, width}, problem.page_size = Divisor::of(16),
  problem.page_limit = batch * width;
  problem.kv_room = 16 * width;
  problem.shared_prefixes = {claims, 2};
  const shared::GatherParams params{
      members, origins,          group_offsets,    group_keys,     gathered, Divisor::of(1),
      4,       problem.q_tokens, most_strip_tiles, Divisor::of(8), 1,        problem};
  for (int block = 0; block < batch; ++block) run_block<shared::Gatherer>(block, round_up(batch, 32), params);
}
}
