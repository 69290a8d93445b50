// How the indexer's kernels treat bad values, for the host.
#include "indexer/cache/problem.h"
#include "indexer/logits/audit.h"

using namespace attngen;
using namespace attngen::indexer;

namespace {

constexpr int kPageSize = 16;

Mailbox mailbox;

struct OneLane {
  static constexpr int kLanes = 1;

  bool* spoiled;
  int columns;

  static int lane() { return 0; }
  static bool any(bool holds) { return holds; }
  static int largest(int value) { return value; }
  void fill_with_nan(int row, Range keys) const {
    for (int key = keys.start; key < keys.end; ++key) spoiled[row * columns + key] = true;
  }
};

PageMap page_map(const int32_t* table, int width, int pages) {
  return {{table, width}, nullptr, width * kPageSize, pages, Divisor::of(kPageSize), {}};
}

void audit(Problem problem, int rows, int next_n, bool whole_ranges, int blocks, OneLane warp) {
  problem.queries.rows = rows;
  problem.queries.next_n = Divisor::of(next_n);
  problem.head_bits = 6;
  problem.needs_whole_ranges = whole_ranges;
  problem.alarm = {&mailbox, 0};
  for (int block = 0; block < blocks; ++block)
    for (int index = 0; index < 3; ++index) Audit(problem, warp, index, 3).run(block, blocks);
}

}  // namespace

// Marks the requests that have been reported since the last call.
extern "C" void take_reports(bool* blamed) {
  for (const Report& report : mailbox.reports)
    if (report.subject.demand != Demand::met) blamed[report.subject.request] = true;
  mailbox = {};
}

extern "C" void audit_packed(int rows, int keys, int columns, const int32_t* starts, const int32_t* ends,
                             int blocks, bool* spoiled) {
  Problem problem{};
  problem.key_count = keys, problem.columns = columns, problem.starts = starts, problem.ends = ends;
  audit(problem, rows, 1, true, blocks, {spoiled, keys});
}

extern "C" void audit_paged(int batch, int next_n, char* lengths, bool is_causal, const int32_t* indices,
                            const int32_t* table, int width, int pages, int columns, bool whole_ranges,
                            const Boundary* schedule, int blocks, bool* spoiled) {
  Problem problem{};
  problem.queries.lengths = {lengths, is_causal ? 4 : 4 * next_n, is_causal ? 0 : 4, 0};
  problem.queries.shortening = is_causal;
  problem.queries.indices = indices;
  problem.page_map = page_map(table, width, pages);
  problem.columns = columns, problem.key_count = lesser(columns, width * kPageSize);
  problem.is_cache_empty = pages == 0;
  problem.schedule = schedule;
  problem.has_cache = true;
  audit(problem, batch * next_n, next_n, whole_ranges, blocks, {spoiled, columns});
}

// Gives each row of a batched append its slot in the cache, -1 for none, or -2 if it is bad.
extern "C" void place_keys(int batch, int tokens, const int32_t* kv_lens, const int32_t* table, int width,
                           int pages, int32_t* slots) {
  index_cache::Problem problem{};
  problem.rows = batch * tokens, problem.tokens = Divisor::of(tokens), problem.batch = batch;
  problem.kv_lens = kv_lens, problem.page_map = page_map(table, width, pages), problem.alarm = {&mailbox, 0};
  for (int row = 0; row < problem.rows; ++row) {
    const Slot slot = problem.slot_of(row, row / tokens);
    slots[row] = slot.exists() ? slot.page * kPageSize + slot.offset : slot.page;
  }
}
