// Loads paged caches of 16 bits in as few instructions as may be, since each takes a slot from the softmax.
// Eight lanes copy a row. If every run of keys lies in one page, a run takes one look-up and no shuffles.
#pragma once

#include "attention/prefill/hopper/loaders.cuh"

namespace attngen::prefill::hopper {

template <class Config>
class RunLoader {
 public:
  DEVICE RunLoader(const Params& params, Storage<Config>& storage)
      : params_(params), problem_(params.problem), storage_(storage) {}

  DEVICE void load_round(Step<Config> keys, Step<Config> values) {
    using attention::Side;
    const Places of_values = places_;
    if (keys.exists()) {
      places_ = locate(keys);
      copy<Side::keys>(storage_.k, storage_.k_pipeline, use_, places_, keys);
    }
    if (values.exists()) copy<Side::values>(storage_.v, storage_.v_pipeline, use_ - 1, of_values, values);
    use_ += keys.exists();
  }

  DEVICE void end() { ptx::drain_copies(); }  // those still in flight arrive on behalf of this thread

 private:
  using KeyPlace = attention::KeyPlace;
  static constexpr int kWarpRows = Config::kKeys / Config::kLoadingWarps;
  static constexpr int kRunKeys = kWarpRows / 4, kBatches = kWarpRows / 32;
  static_assert(kWarpRows % 32 == 0 && Config::kKeyFormat == KvDtype::same);
  static_assert(Config::kBeams == Option::off && Config::kRing == Option::off);

  enum class Way { by_runs, by_offsets, by_addresses };
  struct Places {
    Way way;
    KeyPlace of[kBatches];  // the start of this lane's run, or else its key in each batch of 32
  };

  DEVICE static int first_row() { return threadIdx.x / 32 * kWarpRows; }
  DEVICE static int run_row() { return threadIdx.x / 8 * kRunKeys; }

  DEVICE Way way_of(Step<Config> step) const {
    const attention::KeySpan span = step.span();
    const uint32_t slot = step.tile().sequence.kv_first + span.first;
    if (span.end - span.first < Config::kKeys) return Way::by_addresses;
    if ((slot | problem_.page_size.value) % kRunKeys == 0) return Way::by_runs;
    return params_.schedule.has_short_offsets ? Way::by_offsets : Way::by_addresses;
  }

  DEVICE Places locate(Step<Config> step) const {
    Places places{Way(ptx::uniform(int(way_of(step))))};
    const bool are_runs = places.way == Way::by_runs;
    // By offsets, each eight lanes hold the rows that they copy.
    const int row =
        first_row() + (places.way == Way::by_offsets ? 4 * chunk() + ptx::lane() / 8 : ptx::lane());
    places.of[0] = step.look_up(problem_, are_runs ? run_row() : row);
    UNROLL
    for (int batch = 1; batch < kBatches; ++batch)
      places.of[batch] = are_runs ? KeyPlace{} : step.look_up(problem_, row + 32 * batch);
    UNROLL
    for (KeyPlace& place : places.of) step.check(problem_, place);  // only now, so that the look-ups overlap
    return places;
  }

  template <attention::Side kSide, class Buffer, class Pipeline>
  DEVICE void copy(Buffer* buffers, Pipeline& pipeline, uint32_t use, const Places& places,
                   Step<Config> step) {
    constexpr bool kOfKeys = kSide == attention::Side::keys;
    const auto& source = kOfKeys ? problem_.k : problem_.v;
    const int channels = kOfKeys ? problem_.head_dim.qk : problem_.head_dim.v, kv_head = step.tile().kv_head;
    Buffer& buffer = buffers[pipeline.stage(use)];
    if (places.way == Way::by_offsets) {
      pipeline.wait_empty(use);
      UNROLL
      for (int batch = 0; batch < kBatches; ++batch)
        copy_by_offsets(buffer, first_row() + 32 * batch, source, kv_head, places.of[batch], channels);
    } else {
      const char* row = places.of[0].in(source, kv_head);  // now, since all after the wait delays the copy
      pipeline.wait_empty(use);
      if (places.way == Way::by_runs) {
        copy_run(buffer, row, source.token_stride, channels);
      } else {
        NO_UNROLL
        for (int batch = 0; batch < kBatches; ++batch) {
          attention::RowGather<Buffer, 32, Config::kDtype>(buffer, first_row() + 32 * batch)
              .start(batch ? places.of[kBatches - 1].in(source, kv_head) : row, channels);
        }
      }
    }
    pipeline.full(use).arrive_after_copies();
  }
  static_assert(kBatches <= 2);

  // Channels past the head size become zeros, and so does all of a row that is not `wanted`.
  template <class Buffer>
  DEVICE static void copy_row(uint32_t first, int rows_on, const char* from, int channels,
                              bool wanted = true) {
    UNROLL
    for (int slab = 0; slab < Buffer::kSlabs; ++slab) {
      ptx::copy_async(Buffer::advance(first, rows_on, 8 * slab), from + slab * kSlabRowBytes,
                      wanted && slab * kSlabChannels + chunk() * kChunkChannels < channels);
    }
  }
  DEVICE static int chunk() { return threadIdx.x % 8; }

  // A run starts at a multiple of eight rows, from where `advance` can go any distance.
  template <class Buffer>
  DEVICE static void copy_run(Buffer& buffer, const char* run, int64_t token_stride, int channels) {
    const uint32_t first = ptx::shared_address(&buffer) + Buffer::offset(run_row(), chunk());
    const char* from = run + 16 * chunk();
    UNROLL
    for (int key = 0; key < kRunKeys; ++key, from += token_stride)
      copy_row<Buffer>(first, key, from, channels, run);
  }

  // The cache's first row stands in for one on a bad page, whose tile is spoiled anyway.
  template <class Buffer>
  DEVICE static void copy_by_offsets(Buffer& buffer, int first_row, const Rows& source, int kv_head,
                                     KeyPlace place, int channels) {
    const uint32_t own_chunks = place.token < 0 ? 0
                                                : place.outer * uint32_t(source.outer_stride >> 4) +
                                                      place.token * uint32_t(source.token_stride >> 4);
    const uint32_t first =
        ptx::shared_address(&buffer) + Buffer::offset(first_row + ptx::lane() / 8, chunk());
    const uint4* from = reinterpret_cast<const uint4*>(source.at(0, 0, kv_head)) + chunk();
    UNROLL
    for (int row = 0; row < 32; row += 4) {
      const uint32_t chunks = __shfl_sync(ptx::kAllLanes, own_chunks, row / 4, 8);
      copy_row<Buffer>(first, row, reinterpret_cast<const char*>(from + chunks), channels);
    }
  }

  const Params& params_;
  const Problem& problem_;
  Storage<Config>& storage_;
  uint32_t use_ = 0;  // of the next keys
  Places places_;
};

}  // namespace attngen::prefill::hopper
