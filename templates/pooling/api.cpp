// Checks and launches compress_kv.
#include "device/chunk.h"
#include "generated/arguments/compress_kv.h"
#include "generated/keys.h"
#include "host/checks/page_map.h"
#include "host/driver.h"
#include "host/entry.h"
#include "indexer/format_checks.h"
#include "pooling/problem.h"

namespace attngen::pooling {
namespace {

constexpr int kMostRows = 1 << 26;
constexpr int kMostStepTokens = 2, kFewKeepers = 16, kMostKeepers = 256, kTokensOfAKeeper = 16;
constexpr int kFewestSidedChannels = 32768;  // of a group; with fewer, one block is done as soon as two

Rows by_token(const Tensor& tensor) {
  if (!tensor) return {};
  return {tensor.data(), tensor.ndim() == 3 ? tensor.byte_stride(0) : 0, tensor.byte_stride(-2), 0};
}

void check_tokens(const declared::CompressKv& in, Problem& problem) {
  const int width = in.size.width, unit = Chunk::kChannels << bool(in.overlap),
            most = kMostDim << bool(in.overlap);
  require(0 < width && width % (1 + bool(in.overlap)) == 0,
          "values must have a width that is positive, and even with overlap, got ", width);
  require(width <= most && width % unit == 0, "values must have a width that is a multiple of ", unit,
          " up to ", most, ", got ", width, kLimit);
  const int64_t rows = in.cu_seqlens_q ? in.size.tokens : in.size.batch * in.size.tokens;
  require(rows <= kMostRows && in.size.batch <= kMostRows, "values must have at most ", kMostRows,
          " tokens and sequences, got shape ", in.values.shape(), kLimit);
  problem.element = in.values.dtype() == ATTNGEN_FP32   ? Element::fp32
                    : in.values.dtype() == ATTNGEN_FP16 ? Element::fp16
                                                        : Element::bf16;
  problem.ratio = Divisor::of(in.ratio);
  problem.overlap = in.overlap;
  problem.width = width;
  problem.dim = width >> problem.overlap;
  problem.values = by_token(in.values);
  problem.gates = by_token(in.gates);
  problem.gate_bias = by_token(in.gate_bias.require_shape({in.ratio, width}, "[ratio, width]"));
  problem.out = by_token(
      in.out.require_shape(in.values.leading_shape(in.values.ndim() - 1).with({problem.dim}), "[..., dim]"));
  problem.batch = in.size.batch;
  problem.rows = int(rows);
  problem.tokens = Divisor::of(greater<int>(in.size.tokens, 1));
  problem.cu_seqlens = in.cu_seqlens_q.data<int32_t>();
  problem.kv_lens = in.kv_lens.data<int32_t>();
}

void check_state(const declared::CompressKv& in, Problem& problem) {
  if (problem.entries() == 1) return;
  require(bool(in.state), "a row that pools several tokens needs state and state_page_table");
  in.state.require_shape({Shape::kAny, Shape::kAny, 1, problem.width << bool(in.gates)},
                         "[pages, page_size, 1, the width of values and gates]");
  PageMap map = check_page_map(in.state, in.state_page_table);
  const int64_t needed = int64_t{problem.entries()} - 1 + in.rewind;
  require(map.capacity >= needed, "state_page_table must span ", needed,
          " slots for this ratio, overlap and rewind, got ", map.capacity);
  map.ring = {0, Divisor::of(map.capacity)};
  problem.state = in.state.rows();
  problem.state_map = map;
  problem.rewind = in.rewind;
  const int longest =
      in.cu_seqlens_q ? problem.rows - problem.batch + 1 : problem.tokens.value;  // if none is empty
  if (longest <= kMostStepTokens) return;
  const int kept = int(lesser<int64_t>(longest, needed));
  // A rewind of a whole prompt keeps every token, for a prefix cache.
  problem.keepers =
      Divisor::of(greater(clamp(kept, 1, kFewKeepers), lesser(kept / kTokensOfAKeeper, kMostKeepers)));
}

Rope check_rope(const declared::CompressKv& in, int dim) {
  const Tensor &cos = in.rope_cos, &sin = in.rope_sin;
  require(!cos.empty() && in.rope_start + 2 * int64_t{cos.size(1)} <= dim,
          "rope must have a position, and frequencies that fit the row's ", dim,
          " channels from rope_start, ", in.rope_start, ", on; got shape ", cos.shape());
  const auto by_position = [](const Tensor& table) {
    return Rows{table.data(), table.byte_stride(0), table.byte_stride(1), 0};
  };
  return {by_position(cos), by_position(sin), cos.size(0),
          cos.size(1),      in.rope_start,    bool(in.rope_interleaved)};
}

Cache check_cache(const declared::CompressKv& in, int dim) {
  const Tensor& tensor = in.cache;
  const mla::ScalesAfter after{bool(in.scales_after_row), bool(in.scales_after_page)};
  Cache cache{};
  if (tensor.dtype() != ATTNGEN_UINT8) {
    cache.format = tensor.dtype() == ATTNGEN_FP16 ? Format::fp16 : Format::bf16;
    cache.rows = tensor.require_shape({Shape::kAny, Shape::kAny, 1, dim}, "[pages, page_size, 1, dim]")
                     .require_rows(16)
                     .rows();
  } else if (dim == mla::V4Rows::kChannels) {
    cache.format = Format::v4;
    cache.v4_rows = mla::V4Rows::of(tensor, after);
  } else {
    cache.format = Format::index;
    cache.index_format = indexer::format_in(tensor, dim);
    indexer::check_dim(tensor, dim, cache.index_format == IndexFormat::fp8);
    cache.index_rows = indexer::check_cache(tensor, {cache.index_format, dim});
  }
  if (cache.format != Format::v4) mla::refuse_layout(after);
  require(!in.power_of_two || cache.format == Format::index, "power_of_two needs a cache of the indexer");
  cache.power_of_two = in.power_of_two;
  cache.page_map = check_page_map(tensor, in.page_table);
  return cache;
}

void cut_sides(Problem& problem, int sides) {
  problem.side_channels = problem.dim / sides;
  problem.crew = Divisor::of(problem.side_channels / kQuadChannels);
}

// It depends on the shape of a group alone, as the order of the sums does.
void form_crews(Problem& problem) {
  const int entries = problem.entries();
  cut_sides(problem, entries * problem.dim >= kFewestSidedChannels ? kMostLongSides : 1);
  const int most_crews = kMostThreads / problem.crew.value;
  problem.crew_entries = round_up(ceil_div(entries, most_crews), kPieceEntries);
  problem.crews = ceil_div(entries, problem.crew_entries);
  problem.has_plain_pieces =
      problem.gate_bias.data && problem.element != Element::fp32 && entries % kPieceEntries == 0 &&
      uint64_t(problem.values.token_stride | problem.gates.token_stride | problem.gate_bias.token_stride) <=
          INT32_MAX;
}

Problem check(const declared::CompressKv& in) {
  Problem problem{};
  check_tokens(in, problem);
  check_state(in, problem);
  problem.cache = check_cache(in, problem.dim);
  problem.norm_eps = in.norm_eps;
  problem.norm_weight = in.norm_weight.require_shape({problem.dim}, "[dim]").data<float>();
  if (in.rope_cos) problem.rope = check_rope(in, problem.dim);
  form_crews(problem);
  return problem;
}

Plan plan(const Problem& problem, const Target& target) {
  return single_launch(compress_kv::require_kernel({}, target), problem.batch > 0);
}

void launch(const Problem& checked, const Call& call) {
  const Kernel& kernel = compress_kv::require_kernel({}, call.target);
  if (checked.batch == 0) return;
  Problem problem = checked;
  problem.alarm = call.alarm;
  const int multiprocessors = call.target.multiprocessors;
  const int groups = problem.batch + problem.ratio.ceiling(problem.rows);
  // A block's time goes mostly to finding its group and finishing its row, so more and smaller ones are
  // quicker.
  if (problem.crews == 1 && problem.crew.value > kWarpLanes &&
      groups > multiprocessors * (kMostThreads / problem.crew.value))
    cut_sides(problem, 2);
  const int means = problem.crews > 1 ? problem.crews * problem.dim : 0;
  const int spare_bytes = (kMostThreads * kMostLongSides * kQuadChannels - means) * kMeanBytes;
  driver::Launch launch{unsigned(groups), round_up(problem.crews * problem.crew.value, kWarpLanes),
                        kernel.tiles.shared_bytes - spare_bytes};
  if (problem.crews > 1 && problem.side_channels < problem.dim && 2 * groups <= multiprocessors &&
      driver::largest_cluster(kernel, launch, call.target) >= 2) {
    problem.cluster_bits = 1;
    launch.cluster_blocks = 2;
  }
  launch.blocks = groups << problem.cluster_bits;
  driver::launch(kernel, launch, &problem, call);
  if (!problem.keepers.value) return;
  driver::launch(kernel,
                 {unsigned(problem.batch * problem.keepers.value), kKeepingThreads, 0, "_keep",
                  /*overlaps_previous=*/true},
                 &problem, call);
}

}  // namespace
}  // namespace attngen::pooling

ATTNGEN_ENTRIES(compress_kv, pooling::check, pooling::plan, pooling::launch)
