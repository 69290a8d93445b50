// Checks and launches the buffer operations.
#include <algorithm>
#include <climits>
#include <cstring>
#include <vector>

#include "cache/buffers/layout.h"
#include "generated/arguments/buffers.h"
#include "generated/keys.h"
#include "host/driver.h"
#include "host/entry.h"

namespace attngen::buffers {
namespace {

constexpr int kWindowsPerBlock = kThreads * kWindowsPerThread;
constexpr int kWaves = 4;  // of blocks that copy ranges, so that teams with little to do make room
constexpr int kSmallestTeam = 4;
constexpr int64_t kMaxIndices = int64_t{1} << 32;

int64_t first_size(const Tensor& tensor, const char* axes) {
  require(tensor.ndim() > 0, tensor.name(), " must have shape ", axes, ", got []");
  return tensor.size64(0);
}

Indices indices_of(const Tensor& tensor, const Array& written) {
  const int64_t count = tensor.size64(0);
  require(count < kMaxIndices, tensor.name(), " must have fewer than 2^32 entries, got ", count, kLimit);
  require_apart(written, Array(tensor, 0));
  return {tensor.data(), tensor.byte_stride(0), tensor.dtype() == ATTNGEN_INT64};
}

Fill check_fill(const declared::Fill& in) {
  const Array target(in.buffer, in.element_bytes);
  const int64_t count = in.slots ? in.size.count : 1;
  Fill fill{{}, {}, target.element_bytes};
  if (in.slots) {
    const int64_t slot_count = first_size(in.buffer, "[slots, ...]");
    // Without rows nothing is written, but each slot is still checked.
    const Array row = slot_count ? target.entry() : target.flattened(target.entry().elements() != 0);
    fill.transfer = Layout{row, row, count, target.strides[0], 0}.transfer();
    fill.transfer.slots = indices_of(in.slots, target);
    fill.transfer.slot_count = slot_count;
  } else {
    fill.transfer = Layout{target, target, 1, 0, 0}.transfer();
  }
  fill.transfer.source = nullptr;
  if (in.values) {
    const Array source(in.values, in.element_bytes);
    require_apart(target, source);
    fill.transfer.source = source.data;
    fill.transfer.source_stride = source.strides[0];
    if (in.values.ndim() && 1 < count && count <= kMostCompared) fill.compared_slots = count;
  }
  for (int offset = 0; offset < kWindowBytes; offset += target.element_bytes)
    std::memcpy(reinterpret_cast<char*>(&fill.value) + offset, in.params.value, target.element_bytes);
  return fill;
}

Transfer check_gather(const declared::GatherBatch& in) {
  const int64_t slot_count = first_size(in.buffer, "[slots, ...]");
  Shape shape = in.buffer.shape();
  shape.sizes[0] = in.size.count;
  in.out.require_shape(shape, "[count, ...]");
  const Array source(in.buffer, in.element_bytes), target(in.out, in.element_bytes);
  Transfer transfer =
      Layout{target.entry(), source.entry(), in.size.count, target.strides[0], source.strides[0]}.transfer();
  require_apart(target, source);
  transfer.slots = indices_of(in.slots, target);
  transfer.zeroes_skipped = in.zeroes_skipped;
  transfer.slot_count = slot_count;
  return transfer;
}

Transfer check_tile(const declared::TileBeams& in) {
  const Tensor &rows = in.rows, &out = in.out;
  const int64_t batch = first_size(rows, "[batch, ...]");
  require(first_size(out, "[batch * beams, ...]") == __int128_t(batch) * in.beams, "out must have ", in.beams,
          " rows for each of ", batch, ", got shape ", out.shape());
  const Array source(rows, in.element_bytes), target(out, in.element_bytes);
  Layout layout{target.entry(), source.entry(), batch, target.strides[0] * in.beams, source.strides[0]};
  layout.repeats = in.first_beam_only ? 1 : in.beams;
  layout.repeat_stride = target.strides[0];
  if (!layout.target.has_shape_of(layout.source)) {
    const int64_t elements = layout.source.elements();
    require(elements <= layout.target.elements(), "out must have rows of at least ", elements,
            " elements, got shape ", out.shape());
    require(batch == 0 || (layout.source.is_contiguous() && layout.target.is_contiguous()),
            "rows and out must have contiguous rows if their shapes differ, got ", rows.shape(), " and ",
            out.shape());
    layout.source = layout.source.flattened(elements);
    layout.target = layout.target.flattened(elements);
  }
  require_apart(layout.target.stacked(batch * layout.repeats,
                                      in.first_beam_only ? layout.target_stride : layout.repeat_stride),
                source);
  return layout.transfer();
}

// The fragments' addresses travel with the launch, so there is no table to upload. A launch takes neighbours
// that have the same strides.
std::vector<Fragments> check_merge(const declared::MergeLogits& in) {
  const attngen_merge_logits_params& params = in.params;
  const Array whole(in.out, in.element_bytes);
  const int64_t slots = whole.size(0), steps = whole.size(2), step_stride = whole.strides[2];
  require(params.count >= 0 && (params.fragments || !params.count), "fragments must point to count tensors");
  const auto fragment = [&](int i) { return in.read.required("each of fragments", params.fragments[i]); };
  const int64_t batch = params.count ? first_size(fragment(0), "[batch, beams, vocab]") : 0;
  require(0 <= params.first_step && params.first_step <= steps - params.count,
          "first_step must leave room for ", params.count, " of the ", steps, " in out, got ",
          params.first_step);
  require(0 <= params.first_slot && params.first_slot <= slots - batch, "first_slot must leave room for ",
          batch, " of the ", slots, " in out, got ", params.first_slot);

  Array target = whole.without_axis(2);
  target.shape.sizes[0] = batch;
  target.data += params.first_slot * whole.strides[0] + params.first_step * step_stride;
  Array written = whole;
  written.data = target.data, written.shape.sizes[0] = batch, written.shape.sizes[2] = params.count;
  const auto source_at = [&](int i) {
    return Array(fragment(i).require_dtype_of(in.out).require_shape(target.shape, "[batch, beams, vocab]"),
                 params.element_bytes);
  };
  std::vector<Fragments> launches;
  for (int first = 0, count; first < params.count; first += count) {
    const Array leader = source_at(first);
    Fragments& launch = launches.emplace_back();
    for (count = 0; count < std::min(params.count - first, kFragmentsPerLaunch); ++count) {
      const Array source = source_at(first + count);
      if (!std::equal(source.strides, source.strides + source.shape.ndim, leader.strides)) break;
      require_apart(written, source);
      launch.sources[count] = source.data;
    }
    launch.transfer = Layout{target, leader, count, step_stride, 0}.transfer();
    target.data += count * step_stride;
  }
  return launches;
}

Ranges check_copy(const declared::CopyBatch& in) {
  const Array source(in.source, in.element_bytes), target(in.target, in.element_bytes);
  require(source.is_contiguous(), "source must be contiguous");
  require(target.is_contiguous(), "target must be contiguous");
  return {target.data,
          source.data,
          target.elements(),
          source.elements(),
          indices_of(in.target_offsets, target),
          indices_of(in.source_offsets, target),
          indices_of(in.sizes, target),
          in.size.count,
          source.element_bytes,
          0};
}

bool has_work(const Transfer& transfer) { return transfer.window_count > 0; }
bool has_work(const Fill& fill) { return has_work(fill.transfer); }
bool has_work(const Ranges& ranges) { return ranges.count > 0; }
bool has_work(const std::vector<Fragments>& launches) {
  return !launches.empty() && has_work(launches[0].transfer);
}

template <class Problem>
Plan plan(const Problem& problem, const Target& target) {
  return single_launch(require_kernel(Key{}, target), has_work(problem));
}

void launch_entry(const char* suffix, int64_t blocks, const void* problem, const Call& call) {
  require(blocks <= INT_MAX, "the call must write fewer than 2^41 pieces of memory", kLimit);
  driver::launch(require_kernel(Key{}, call.target), {unsigned(blocks), kThreads, 0, suffix}, problem, call);
}

int64_t blocks_for(int64_t windows) { return ceil_div<int64_t>(windows, kWindowsPerBlock); }

void launch(const Transfer& given, const Call& call) {
  Transfer transfer = given;
  transfer.alarm = call.alarm;
  launch_entry("", blocks_for(transfer.window_count), &transfer, call);
}

void launch(const Fill& given, const Call& call) {
  if (!has_work(given)) return;
  Fill fill = given;
  fill.transfer.alarm = call.alarm;
  const int64_t blocks = blocks_for(fill.transfer.window_count);
  fill.filling_blocks = blocks;
  launch_entry("_fill", blocks + ceil_div(fill.compared_slots * kWarpLanes, kThreads), &fill, call);
}

void launch(const std::vector<Fragments>& launches, const Call& call) {
  for (const Fragments& fragments : launches)
    launch_entry("_fragments", blocks_for(fragments.transfer.window_count), &fragments, call);
}

void launch(const Ranges& given, const Call& call) {
  Ranges ranges = given;
  ranges.alarm = call.alarm;
  const int64_t teams = ceil_div<int64_t>(ranges.count, kThreads);
  const int64_t fair_share =
      kWaves * kBlocksPerSm * call.target.multiprocessors / std::max<int64_t>(teams, 1);
  const int64_t most_useful = blocks_for(windows_of(ranges.target_elements * ranges.element_bytes, 0));
  ranges.blocks_per_team =
      std::min(std::max<int64_t>(fair_share, kSmallestTeam), std::max<int64_t>(most_useful, 1));
  launch_entry("_ranges", teams * ranges.blocks_per_team, &ranges, call);
}

}  // namespace
}  // namespace attngen::buffers

ATTNGEN_ENTRIES(fill, buffers::check_fill, buffers::plan, buffers::launch)
ATTNGEN_ENTRIES(gather_batch, buffers::check_gather, buffers::plan, buffers::launch)
ATTNGEN_ENTRIES(copy_batch, buffers::check_copy, buffers::plan, buffers::launch)
ATTNGEN_ENTRIES(tile_beams, buffers::check_tile, buffers::plan, buffers::launch)
ATTNGEN_ENTRIES(merge_logits, buffers::check_merge, buffers::plan, buffers::launch)
