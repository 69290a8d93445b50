#include "copies.h"

#include <cstring>

#include "../kernel/machine.h"
#include "barriers.h"
#include "memory.h"
#include "settings.h"

namespace emulator {
namespace {

// Of its span, the first `global_bytes` are in global memory too. The others load as zeros.
struct Piece {
  Span span;
  unsigned char* global;
  uint32_t global_bytes;
  bool is_added = false;  // a store of floats
};

// Pieces of one thread, in the order in which they were issued.
struct Queue {
  struct Entry {
    Piece piece;
    Site site;
  };
  std::vector<Entry> entries;
  std::vector<size_t> group_ends;
  size_t landed = 0;
  uint32_t landing_time = 0;

  void clear() { entries.clear(), group_ends.clear(), landed = landing_time = 0; }
  size_t end_of_all_but(size_t groups) const {
    return group_ends.size() > groups ? group_ends[group_ends.size() - 1 - groups] : 0;
  }
};

// What an mbarrier waits for: a TMA load's pieces, or the first `copies` of a thread's cp.async.
struct Promise {
  Mbarrier* barrier;
  int thread;
  size_t copies;
  std::vector<Piece> pieces;
  Site site;
};

Queue copies[kMostThreads], stores[kMostThreads];
std::vector<Promise> promises;

void land_load(const Piece& piece, Use use, int agent, Site site) {
  unsigned char* shared = shared_bytes(piece.span);
  if (piece.global_bytes) std::memcpy(shared, piece.global, piece.global_bytes);
  std::memset(shared + piece.global_bytes, 0, piece.span.bytes - piece.global_bytes);
  end_access(piece.span, use, agent, site);
}

void land_copies(int thread, size_t end, Knowledge& observer) {
  Queue& queue = copies[thread];
  const int agent = copies_of(thread / kLanes);
  if (queue.landed < end) queue.landing_time = ++time_of[agent];
  for (; queue.landed < end; ++queue.landed)
    land_load(queue.entries[queue.landed].piece, Use::cp_async, agent, queue.entries[queue.landed].site);
  observer.done[agent] = std::max(observer.done[agent], queue.landing_time);
}

void keep(const Promise& promise) {
  if (promise.pieces.empty()) {
    land_copies(promise.thread, promise.copies, promise.barrier->arriving);
    return promise.barrier->arrive();
  }
  const int agent = copies_of(promise.thread / kLanes);
  promise.barrier->arriving.done[agent] = ++time_of[agent];
  int bytes = 0;
  for (const Piece& piece : promise.pieces)
    land_load(piece, Use::tma_load, agent, promise.site), bytes += piece.span.bytes;
  promise.barrier->count_bytes(bytes);
}

void make_promise(Promise promise) {
  if (settings.early) return keep(promise);
  promises.push_back(std::move(promise));
}

std::vector<Piece> pieces_of_box(uint64_t map_address, int rank, Coordinates at, uint32_t address) {
  if (is_on_a_stack(map_address)) fail("a tensor map must be in the kernel's parameters, not a copy of them");
  const auto& map = *reinterpret_cast<const TensorMap*>(global_bytes(map_address, sizeof(TensorMap), 64));
  if (map.signature != TensorMap::kSignature) fail("the tensor map was never encoded");
  if (map.rank != rank) fail("a tensor map of rank %d is given %d coordinates", map.rank, rank);
  if (at.at[0] * map.element_bytes % 16) fail("a box cannot start at element %d: it is misaligned", at.at[0]);
  shared_bytes({address, 0}, 128);

  const uint32_t row_bytes = map.box[0] * map.element_bytes,
                 pitch = std::max<uint32_t>(row_bytes, map.swizzle_bytes);
  int rows = 1;
  for (int axis = 1; axis < rank; ++axis) rows *= map.box[axis];
  std::vector<Piece> pieces;
  for (int row = 0; row < rows; ++row) {
    uintptr_t start = map.base;
    bool is_inside = true;
    for (int axis = 1, rest = row; axis < rank; rest /= map.box[axis++]) {
      const uint64_t index = int64_t{at.at[axis]} + rest % map.box[axis];
      is_inside &= index < map.sizes[axis];
      start += index * map.byte_strides[axis];
    }
    for (uint32_t byte = 0; byte < row_bytes; byte += 16) {
      const uint64_t offset = int64_t{at.at[0]} * map.element_bytes + byte,
                     end = map.sizes[0] * map.element_bytes;
      const uint32_t inside = is_inside && offset < end ? std::min<uint64_t>(16, end - offset) : 0;
      pieces.push_back({{swizzled(address + row * pitch + byte, map.swizzle_bytes), 16},
                        global_bytes(start + offset, inside, 1),
                        inside});
    }
  }
  return pieces;
}

Piece bulk_piece(uint32_t shared, uint64_t global, uint32_t bytes) {
  if (bytes % 16) fail("a bulk copy cannot have %u bytes", bytes);
  return {{shared, bytes}, global_bytes(global, bytes, 16), bytes};
}

void start_load(std::vector<Piece> pieces, uint32_t barrier) {
  for (const Piece& piece : pieces) begin_access(piece.span, Use::tma_load, 16);
  make_promise({&mbarrier_at(barrier), thread_index, 0, std::move(pieces), launch.module->site()});
}

void start_store(const std::vector<Piece>& pieces) {
  for (const Piece& piece : pieces) {
    begin_access(piece.span, Use::tma_store, 16);
    stores[thread_index].entries.push_back({piece, launch.module->site()});
  }
}

}  // namespace

void reset_copies() {
  for (unsigned thread = 0; thread < launch.threads; ++thread) copies[thread].clear(), stores[thread].clear();
  promises.clear();
}

bool land_a_copy() {
  if (promises.empty()) return false;
  size_t chosen = random_below(promises.size());
  for (size_t earlier = chosen; earlier--;)  // one thread's arrivals come in order
    if (promises[earlier].thread == promises[chosen].thread && promises[chosen].pieces.empty())
      chosen = earlier;
  const Promise promise = std::move(promises[chosen]);
  promises.erase(promises.begin() + chosen);
  keep(promise);
  return true;
}

void check_stores_at_exit() {
  for (unsigned thread = 0; thread < launch.threads; ++thread)
    if (const Queue& queue = stores[thread]; queue.landed < queue.entries.size())
      fail("the block exits before the TMA store of thread %u at %s has read its source", thread,
           launch.module->describe(queue.entries.back().site).c_str());
}

void copy_async(uint32_t destination, uint64_t source, int bytes, int read_bytes) {
  const uint32_t read = read_bytes < 0 ? bytes : read_bytes;
  if (read > uint32_t(bytes)) fail("a cp.async of %d bytes cannot read %u", bytes, read);
  const Piece piece{{destination, uint32_t(bytes)}, global_bytes(source, read, read ? bytes : 1), read};
  begin_access(piece.span, Use::cp_async, bytes);
  copies[thread_index].entries.push_back({piece, launch.module->site()});
  if (Knowledge nobody; settings.early)
    land_copies(thread_index, copies[thread_index].entries.size(), nobody);
}

void commit_copies() { copies[thread_index].group_ends.push_back(copies[thread_index].entries.size()); }

void wait_for_copies(int pending_groups) {
  land_copies(thread_index, copies[thread_index].end_of_all_but(pending_groups), known_to[own_warp()]);
}

void arrive_after_copies(uint32_t address, bool is_counted) {
  Mbarrier& barrier = mbarrier_at(address);
  release_to(barrier.arriving);
  barrier.missing_arrivals += !is_counted;
  make_promise({&barrier, thread_index, copies[thread_index].entries.size(), {}, 0});
}

void tma_load(uint32_t destination, uint64_t map, int rank, Coordinates at, uint32_t barrier) {
  start_load(pieces_of_box(map, rank, at, destination), barrier);
}

void bulk_load(uint32_t destination, uint64_t source, int bytes, uint32_t barrier) {
  start_load({bulk_piece(destination, source, bytes)}, barrier);
}

void tma_store(uint64_t map, int rank, Coordinates at, uint32_t source) {
  for (int axis = 0; axis < rank; ++axis)
    if (at.at[axis] < 0) fail("a TMA store cannot start at %d", at.at[axis]);
  start_store(pieces_of_box(map, rank, at, source));
}

void bulk_store(uint64_t destination, uint32_t source, int bytes) {
  start_store({bulk_piece(source, destination, bytes)});
}

void bulk_add(uint64_t destination, uint32_t source, int bytes) {
  Piece piece = bulk_piece(source, destination, bytes);
  piece.is_added = true;
  start_store({piece});
}

void commit_stores() { stores[thread_index].group_ends.push_back(stores[thread_index].entries.size()); }

void wait_for_stores(int pending_groups) {
  Queue& queue = stores[thread_index];
  for (const size_t end = queue.end_of_all_but(pending_groups); queue.landed < end; ++queue.landed) {
    const auto& [piece, site] = queue.entries[queue.landed];
    if (piece.is_added) {
      const auto* terms = reinterpret_cast<const float*>(shared_bytes(piece.span));
      for (size_t i = 0; i < piece.global_bytes / sizeof(float); ++i)
        reinterpret_cast<float*>(piece.global)[i] += terms[i];
    } else if (piece.global_bytes) {
      std::memcpy(piece.global, shared_bytes(piece.span), piece.global_bytes);
    }
    end_access(piece.span, Use::tma_store, own_warp(), site);
  }
}

}  // namespace emulator
