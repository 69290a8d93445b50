// Checks and launches move_kv and compact_kv.
#include <algorithm>
#include <climits>
#include <tuple>
#include <vector>

#include "cache/move_kv/problem.h"
#include "device/chunk.h"
#include "generated/arguments/move_kv.h"
#include "generated/keys.h"
#include "host/checks/page_map.h"
#include "host/driver.h"
#include "host/entry.h"

namespace attngen::move_kv {
namespace {

constexpr int kMaxBatch = INT_MAX / kMaxPlanes;
constexpr int kMaxChosen = 1 << 30;
constexpr int64_t kMaxTokenBytes = 1 << 30;
constexpr int64_t kMaxPlanesOfTensor = 1 << 16;

struct Plane {
  PlaneShape shape;
  char* data;

  auto shape_key() const {
    return std::tuple(shape.page_stride, shape.token_stride, shape.head_stride, shape.units_per_head.value,
                      shape.units_per_token, shape.unit_bytes);
  }
  bool operator<(const Plane& other) const {
    return std::pair(shape_key(), data) < std::pair(other.shape_key(), other.data);
  }
  bool operator==(const Plane& other) const { return data == other.data && shape_key() == other.shape_key(); }
};

struct Request {
  Problem common;  // without planes
  int batch;
  std::vector<Plane> planes;  // those of one shape together

  bool is_empty() const {
    return batch == 0 || common.max_accepted + common.max_chosen == 0 || planes.empty();
  }
};

enum class Heads { together, apart };

PlaneShape shape_of(const Tensor& cache, Heads moved) {
  int64_t heads = cache.size(-2), head_bytes = int64_t{cache.size(-1)} * cache.element_bytes();
  require(head_bytes <= kMaxTokenBytes / heads, cache.name(), " must have at most 2^30 bytes a token, got ",
          heads, " heads of ", head_bytes, kLimit);
  int64_t head_stride = cache.byte_stride(-2);
  if (moved == Heads::together && head_stride == head_bytes) {  // one run of bytes may allow wider units
    head_bytes *= heads;
    heads = 1;
    head_stride = 0;
  }
  uintptr_t alignments = uintptr_t(cache.data()) | head_bytes | head_stride;
  for (int axis = 0; axis < cache.ndim() - 2; ++axis) alignments |= cache.byte_stride(axis);
  const int unit = alignments % sizeof(Chunk) == 0      ? sizeof(Chunk)
                   : alignments % sizeof(uint32_t) == 0 ? sizeof(uint32_t)
                                                        : 1;
  const int units_per_head = int(head_bytes / unit);
  return {cache.byte_stride(-4),
          cache.byte_stride(-3),
          head_stride,
          Divisor::of(units_per_head),
          int(heads * units_per_head),
          unit,
          0};
}

void add_planes(const Tensor& cache, Heads moved, std::vector<Plane>& planes) {
  if (cache.empty()) return;
  const auto count = [&](int axis) -> int64_t { return cache.ndim() < -axis ? 1 : cache.size(axis); };
  const auto step = [&](int axis) { return cache.ndim() < -axis ? 0 : cache.byte_stride(axis); };
  require(count(-6) * count(-5) <= kMaxPlanesOfTensor, cache.name(), " must stack at most ",
          kMaxPlanesOfTensor, " caches, got ", count(-6) * count(-5), kLimit);
  const PlaneShape shape = shape_of(cache, moved);
  for (int64_t outer = 0; outer < count(-6); ++outer)
    for (int64_t inner = 0; inner < count(-5); ++inner)
      planes.push_back({shape, cache.data() + outer * step(-6) + inner * step(-5)});
}

Tensor check_cache(const attngen_tensor& view, const TensorReader& reader) {
  const Tensor cache = reader.required("each of caches", view);
  cache.require_dtype({ATTNGEN_FP16, ATTNGEN_BF16, ATTNGEN_FP32, ATTNGEN_INT8, ATTNGEN_FP8_E4M3,
                       ATTNGEN_FP8_E5M2, ATTNGEN_FP4_E2M1_X2});
  cache.require_ndim(std::max(cache.ndim(), 4), "[..., pages, page_size, heads, dim]");
  return cache.require_rows(1).require_writable();
}

template <class Arguments>
Tensor check_first_cache(const Arguments& in) {
  require(in.params.count > 0 && in.params.caches, "caches must hold at least one tensor, got none");
  return check_cache(in.params.caches[0], in.read);
}

bool has_layout_of(const Tensor& a, const Tensor& b) {
  bool is_alike = a.ndim() == b.ndim() && a.dtype() == b.dtype();
  for (int axis = 0; is_alike && axis < a.ndim(); ++axis)
    is_alike = a.size(axis) == b.size(axis) && a.stride(axis) == b.stride(axis);
  return is_alike;
}

// Each is compared with the next in memory, as a model has hundreds. Those of one pool repeat at even steps,
// and one comparison stands for them all.
void check_apart(const std::vector<Tensor>& caches) {
  std::vector<const Tensor*> sorted;
  for (const Tensor& cache : caches)
    if (cache.has_memory()) sorted.push_back(&cache);
  std::sort(sorted.begin(), sorted.end(), [](auto* a, auto* b) { return a->data() < b->data(); });
  for (size_t i = 1; i < sorted.size(); ++i) {
    const Tensor &earlier = *sorted[i - 1], &later = *sorted[i];
    const bool repeats = i > 1 && later.data() - earlier.data() == earlier.data() - sorted[i - 2]->data() &&
                         has_layout_of(later, earlier) && has_layout_of(later, *sorted[i - 2]);
    require(repeats || is_same_view(earlier, later) || !overlap(earlier, later),
            "caches are written, so two of them must not overlap unless they are the same tensor");
  }
}

template <class Arguments>
std::vector<Plane> check_planes(const Arguments& in, const Tensor& first, Heads moved) {
  std::vector<Plane> planes;
  std::vector<Tensor> caches;
  caches.reserve(in.params.count);
  for (int i = 0; i < in.params.count; ++i) {
    const Tensor& cache = caches.emplace_back(check_cache(in.params.caches[i], in.read));
    if (cache.size(-4) != first.size(-4) || cache.size(-3) != first.size(-3))
      refuse("each of caches must have the first one's ", first.size(-4), " pages of ", first.size(-3),
             " tokens, got shape ", cache.shape(), " at index ", i);
    if (moved == Heads::apart && cache.size(-2) != first.size(-2))
      refuse("each of caches must have the first one's ", first.size(-2), " heads, got shape ", cache.shape(),
             " at index ", i);
    add_planes(cache, moved, planes);
  }
  check_apart(caches);
  // Layers may share a cache, whose tokens must move only once.
  std::sort(planes.begin(), planes.end());
  planes.erase(std::unique(planes.begin(), planes.end()), planes.end());
  return planes;
}

Request check_move(const declared::MoveKv& in) {
  const Tensor first = check_first_cache(in);
  const int batch = in.size.batch, width = in.size.tokens;
  if (batch > kMaxBatch || width > kMaxAccepted)
    refuse("accepted must have a shape of at most ", Shape{kMaxBatch, kMaxAccepted}, ", got ",
           in.accepted.shape(), kLimit);
  Problem common{};
  common.accepted = in.accepted.table();
  common.max_accepted = width;
  common.band = Divisor::of(kMaxAccepted / std::max(width, 1));
  common.blocks_per_plane = Divisor::of(1);
  common.prefix_lens = in.prefix_lens.data<int32_t>();
  common.page_map =
      check_page_map(first, in.page_table, in.kv_starts.data<int32_t>(), in.kept_tokens, in.ring_size);
  const int cycle = common.page_map.ring.cycle.value;
  require(cycle == 0 || width <= cycle, "accepted must have at most ring_size - kept_tokens = ", cycle,
          " columns, got ", width);
  return {common, batch, check_planes(in, first, Heads::together)};
}

Request check_compact(const declared::CompactKv& in) {
  const Tensor first = check_first_cache(in);
  const int batch = in.size.batch, heads = first.size(-2), lists = in.chosen.size(1), width = in.size.tokens;
  require(lists == heads || lists == 1, "chosen must have a list for each of the ", heads,
          " heads, or one for all, got ", lists);
  require(int64_t{batch} * heads <= kMaxBatch && width <= kMaxChosen, "chosen must have at most ", kMaxBatch,
          " lists of 2^30 tokens, got ", batch, " sequences of ", heads, " heads, and ", width, " tokens",
          kLimit);
  Problem common{};
  common.chosen = {in.chosen.data(), in.chosen.byte_stride(0), 0, in.chosen.byte_stride(1)};
  common.max_chosen = width;
  common.blocks_per_plane = Divisor::of(std::max(heads, 1));
  common.page_map = check_page_map(first, in.page_table, in.kv_starts.data<int32_t>());
  return {common, batch, check_planes(in, first, Heads::apart)};
}

Plan plan(const Request& request, const Target& target) {
  return single_launch(require_kernel(Key{}, target), !request.is_empty());
}

// Puts as many planes as fit, from `first` on, into one launch's parameters.
Problem fill(const Request& request, size_t first) {
  Problem problem = request.common;
  const Plane* planes = &request.planes[first];
  const int most = int(std::min<size_t>(request.planes.size() - first, kMaxPlanes));
  int count = 0;
  for (int shapes = 0; count < most; ++count) {
    if (count == 0 || planes[count].shape_key() != planes[count - 1].shape_key()) {
      if (shapes == kMaxShapes) break;
      problem.shapes[shapes++] = planes[count].shape;
    }
    problem.planes[count] = planes[count].data;
    problem.shapes[shapes - 1].end_plane = count + 1;
  }
  problem.plane_count = Divisor::of(count);
  return problem;
}

void launch(const Request& request, const Call& call) {
  const Plan chosen = plan(request, call.target);
  if (chosen.kernel_count == 0) return;
  for (size_t first = 0; first < request.planes.size();) {
    Problem problem = fill(request, first);
    problem.alarm = call.alarm;
    const unsigned blocks = request.batch * problem.plane_count.value * problem.blocks_per_plane.value;
    driver::launch(*chosen.kernels[0], {blocks, kThreads, 0}, &problem, call);
    first += problem.plane_count.value;
  }
}

}  // namespace
}  // namespace attngen::move_kv

ATTNGEN_ENTRIES(move_kv, move_kv::check_move, move_kv::plan, move_kv::launch)
ATTNGEN_ENTRIES(compact_kv, move_kv::check_compact, move_kv::plan, move_kv::launch)
