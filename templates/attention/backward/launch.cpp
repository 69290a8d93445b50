#include "attention/backward/launch.h"

#include "attention/prefill/tensor_maps.h"
#include "attention/training.h"
#include "attention/workspace.h"

namespace attngen::backward {
namespace {

using attention::Reserved;

Key key_of(const attention::Problem& problem) {
  Key key{};
  key.dtype = problem.dtype;
  key.head_dim = problem.head_dim;
  key.alibi = problem.alibi_slopes.data;
  key.softcapping = problem.softcap != 0;
  key.dropout = problem.dropout != 0;
  key.key_ranges = problem.key_ranges.data;
  key.custom_mask = problem.mask.blocks.data;
  key.bias = problem.bias.data;
  key.distance_bias = problem.distance_bias.data;
  return key;
}

// Each ragged request may end in a partial tile.
int64_t most_tiles(int batch, int tokens, bool is_ragged, int rows) {
  if (!is_ragged) return int64_t{batch} * ceil_div(tokens, rows);
  return batch ? tokens / rows + lesser(batch, tokens) : 0;
}

int checked_count(int64_t count) {
  require(count <= INT32_MAX / 4, "q must have fewer sequences or heads to have a gradient", kLimit);
  return int(count);
}

// A section should fill the card a few times. With fewer lanes, the tiles of one would start too close
// together not to wait for one another, and its longest too late. With more, they would share less in L2.
// `together` lanes read the same keys.
Order order_of(int batch, int64_t tiles, int lanes, int together, int64_t section_items) {
  constexpr int kMostBunch = 32;
  const int64_t chains = greater<int64_t>(section_items * batch / greater<int64_t>(tiles, 1), 1);
  const int most = clamp<int64_t>(chains / together, 1, kMostBunch);
  const int bunch = greater(ceil_div(batch, greater(ceil_div(batch, most), 1)), 1);
  const int widest = clamp<int64_t>(chains / bunch, together, lanes);
  return {lanes, round_up(ceil_div(lanes, ceil_div(lanes, widest)), together), bunch, 0};
}

hopper::MapPair maps_of(const Problem& problem, bool of_keys, int box) {
  attention::Problem side = problem.forward;
  const auto [qk, v] = side.head_dim;
  if (of_keys)
    return {prefill::key_map(side, "k", side.k, qk, box), prefill::key_map(side, "v", side.v, v, box)};
  side.kv_outer = side.cu_seqlens_q ? 1 : side.batch, side.kv_tokens = side.q_tokens,
  side.kv_heads = side.heads;
  return {prefill::key_map(side, "q", side.q, qk, box),
          prefill::key_map(side, "grad_out", problem.grad_out, v, box)};
}

class Launches {
 public:
  Launches(const Problem& problem, const Target& target)
      : problem_(problem),
        forward_(problem.forward),
        multiprocessors_(target.multiprocessors),
        kernel_(attention::require_training_kernel("A backward pass", key_of(forward_), target)),
        tiles_(tiles_of(kernel_)) {
    if (problem.grad_bias.data || sums_diagonals()) {
      const Target any_backend{target.sm, target.multiprocessors, Backend::any};
      bias_kernel_ = &attention::require_training_kernel("The gradient of a bias or of slopes",
                                                         bias_gradients::Key{forward_.dtype}, any_backend);
    }
    count_tiles();
    reserve_workspace();
  }

  Plan plan() const {
    Plan plan = single_launch(kernel_, true, layout_.bytes());
    if (bias_kernel_) plan.add(*bias_kernel_);
    return plan;
  }

  void run(const Call& call) const {
    call.require_workspace(layout_.bytes());
    Params params{problem_, schedule_in(call)};
    params.problem.forward.alarm = call.alarm;
    // Everything that can be refused comes before the first launch.
    const bool on_hopper = kernel_.backend == Backend::hopper && has_work();
    const auto with_maps = [&](bool holds_keys, int width) {
      return hopper::Params{params,
                            maps_of(problem_, holds_keys, holds_keys ? tiles_.held_keys : tiles_.held),
                            maps_of(problem_, !holds_keys, width)};
    };
    const hopper::Params over_keys =
        on_hopper ? with_maps(true, tiles_.rows) : hopper::Params{params, {}, {}};
    const hopper::Params over_queries =
        on_hopper && !tiles_.is_fused ? with_maps(false, tiles_.keys) : over_keys;
    const auto help = [&](const char* suffix, int64_t blocks) {
      const unsigned count = greater<int64_t>(blocks, multiprocessors_);
      driver::launch(kernel_, {count, kHelperThreads, 0, suffix, /*overlaps_previous=*/true}, &params, call);
    };
    const auto sweep = [&](const char* suffix, const hopper::Params& of_pass, int items) {
      const unsigned blocks = !has_work() ? 0 : on_hopper ? lesser(items, multiprocessors_) : items;
      driver::launch(kernel_,
                     {blocks, tiles_.threads, tiles_.shared_bytes, suffix, /*overlaps_previous=*/true},
                     &of_pass, call);
    };

    driver::launch(kernel_, {1, 32, 0, "_plan"}, &params, call);
    help("_prepare", slot_heads_);
    driver::launch(kernel_,
                   {2u * multiprocessors_, kSquareThreads, kRenormalizeSharedBytes, "_renormalize",
                    /*overlaps_previous=*/true},
                   &params, call);
    sweep("", over_keys, key_items_);
    if (tiles_.sums_values_apart) sweep("_values", over_keys, key_items_);
    if (!tiles_.is_fused) sweep("_queries", over_queries, query_items_);
    help("_finish", (problem_.grad_sinks ? forward_.heads : 0) + (tiles_.is_fused ? slot_heads_ : 0) +
                        (schedule_.splits > 1 ? schedule_.most_key_tiles * forward_.kv_heads : 0));
    if (bias_kernel_) sum_biases({params, false, shares_, diagonals_.in(call)}, call);
  }

 private:
  bool has_work() const { return slot_heads_ > 0 && key_items_ > 0; }
  bool sums_diagonals() const { return problem_.grad_slopes.data || problem_.grad_distance_bias.data; }

  void count_tiles() {
    const attention::Problem& p = forward_;
    const int group = p.heads / p.kv_heads, blocks = multiprocessors_ * tiles_.blocks_per_sm;
    const int64_t key_tiles = most_tiles(p.batch, p.kv_tokens, p.cu_seqlens_k, tiles_.held_keys);
    const int64_t query_tiles = most_tiles(p.batch, p.q_tokens, p.cu_seqlens_q, tiles_.held);
    schedule_.slot_rows = tiles_.rows;
    schedule_.most_slots = checked_count(most_tiles(p.batch, p.q_tokens, p.cu_seqlens_q, tiles_.rows));
    slot_heads_ = checked_count(int64_t{schedule_.most_slots} * p.heads);
    schedule_.most_key_tiles = checked_count(key_tiles);

    // The longest causal tile is twice the average, so two for each block are needed to keep all busy.
    const int64_t whole_groups = greater<int64_t>(key_tiles * p.kv_heads, 1);
    const int wanted = lesser<int64_t>(ceil_div<int64_t>(7 * blocks / 4, whole_groups), group);
    schedule_.splits = p.batch_invariant ? 1 : ceil_div(group, group / greater(wanted, 1));
    const int lanes = p.kv_heads * schedule_.splits;
    key_items_ = checked_count(key_tiles * lanes);
    query_items_ = tiles_.is_fused ? 0 : checked_count(query_tiles * p.heads);
    schedule_.keys.order = order_of_keys(key_tiles, lanes, blocks);
    schedule_.section_heads =
        clamp<int64_t>(int64_t{schedule_.keys.order.section_lanes} * p.heads / lanes, 1, p.heads);
    schedule_.queries.order = order_of(p.batch, query_tiles, p.heads, group, 2 * blocks);

    const int64_t request_heads = greater<int64_t>(int64_t{p.batch} * p.heads, 1);
    shares_ = clamp<int64_t>(ceil_div<int64_t>(16 * multiprocessors_, request_heads), 1,
                             greater(ceil_div(p.q_tokens, kSquare), 1));
    const auto tiles = [](int rows) { return int64_t{ceil_div(rows, kSquare)}; };
    bias_tiles_ = checked_count(tiles(problem_.bias_tokens) * tiles(problem_.bias_keys) *
                                problem_.bias_sequences * problem_.bias_heads);
  }

  // Causal tiles that start together end one after another, so the next wave starts spread out. If far enough
  // to miss one another in L2, that wave goes up from the diagonal: each tile then starts where the one
  // before has just arrived.
  Order order_of_keys(int64_t tiles, int lanes, int blocks) const {
    constexpr int kLeastSpread = 6, kChains = 16;  // in steps; in a section
    const attention::Problem& p = forward_;
    const bool is_triangle = p.window_right == 0 && p.window_left == kUnbounded && !p.chunk.value &&
                             p.q_tokens == p.kv_tokens && !p.batch_invariant;
    const bool alternates = tiles_.is_fused && is_triangle &&
                            int64_t{p.heads / lanes} * tiles_.held_keys >= kLeastSpread * tiles_.rows;
    const int64_t section = alternates || !tiles_.is_fused
                                ? 2 * blocks
                                : clamp<int64_t>(kChains * tiles / greater(p.batch, 1), blocks, 4 * blocks);
    Order order = order_of(p.batch, tiles, lanes, 1, section);
    order.wave = alternates ? blocks : 0;
    return order;
  }

  void reserve_workspace() {
    const size_t batch = forward_.batch, slot_heads = slot_heads_;
    const size_t fused_slots = tiles_.is_fused ? slot_heads : 0;
    layout_.reserve(summary_);
    layout_.reserve(requests_, batch);
    layout_.reserve(offsets_, 3 * (batch + 1));
    layout_.reserve(items_, size_t(key_items_) + query_items_);
    layout_.reserve(statistics_, slot_heads * kStatistics * tiles_.rows);
    layout_.reserve(sink_terms_, problem_.grad_sinks ? slot_heads * kHelperWarps : 0);
    layout_.reserve(turns_, fused_slots * kSumParts);
    layout_.reserve(query_sums_, fused_slots * tiles_.rows * tiles_.dim_qk);
    layout_.reserve(partials_, schedule_.splits > 1
                                   ? size_t(key_items_) * tiles_.held_keys * (tiles_.dim_qk + tiles_.dim_v)
                                   : 0);
    const size_t columns = (problem_.grad_distance_bias.data ? 2 * forward_.distance_bias.reach + 1 : 0) + 1;
    layout_.reserve(diagonals_, sums_diagonals() ? batch * forward_.heads * shares_ * columns : 0);
  }

  Schedule schedule_in(const Call& call) const {
    Schedule schedule = schedule_;
    schedule.summary = summary_.in(call);
    schedule.requests = requests_.in(call);
    schedule.slots = offsets_.in(call);
    schedule.keys.offsets = schedule.slots + forward_.batch + 1;
    schedule.queries.offsets = schedule.keys.offsets + forward_.batch + 1;
    schedule.keys.items = items_.in(call);
    schedule.queries.items = schedule.keys.items + key_items_;
    schedule.statistics = statistics_.in(call);
    schedule.sink_terms = sink_terms_.in(call);
    schedule.turns = turns_.in(call);
    schedule.query_sums = query_sums_.in(call);
    schedule.partials = partials_.in(call);
    return schedule;
  }

  void sum_biases(BiasParams params, const Call& call) const {
    const attngen::Tiles& tiles = bias_kernel_->tiles;
    const auto launch = [&](int64_t blocks) {
      driver::launch(*bias_kernel_, {unsigned(blocks), tiles.threads, tiles.shared_bytes, "", true}, &params,
                     call);
    };
    launch(bias_tiles_);
    if (!sums_diagonals()) return;
    params.sums_diagonals = true;
    launch(int64_t{forward_.batch} * forward_.heads * shares_);
    const int64_t sums = int64_t{forward_.heads} * (params.distances() + problem_.grad_slopes.rows);
    const unsigned blocks = ceil_div<int64_t>(sums, kHelperWarps);
    driver::launch(*bias_kernel_, {blocks, kHelperThreads, 0, "_sum", true}, &params, call);
  }

  const Problem& problem_;
  const attention::Problem& forward_;
  int multiprocessors_;
  const Kernel& kernel_;
  const Tiles& tiles_;
  const Kernel* bias_kernel_ = nullptr;
  Schedule schedule_{};
  int slot_heads_, key_items_, query_items_, shares_, bias_tiles_;  // the most of each

  attention::WorkspaceLayout layout_;
  Reserved<Summary> summary_;
  Reserved<Request> requests_;
  Reserved<Item> items_;
  Reserved<int32_t> offsets_, turns_;
  Reserved<float> statistics_, sink_terms_, query_sums_, partials_, diagonals_;
};

}  // namespace

Plan plan(const Problem& problem, const Target& target) { return Launches(problem, target).plan(); }
void run(const Problem& problem, const Call& call) { Launches(problem, call.target).run(call); }

}  // namespace attngen::backward
