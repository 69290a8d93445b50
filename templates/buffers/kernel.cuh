// Fills and copies whose shapes the host knows. Windows are numbered through all runs, and dealt out evenly.
#pragma once

#include "buffers/move.cuh"
#include "buffers/problem.h"

namespace attngen::buffers {

DEVICE int64_t own_window(int turn) {
  return (int64_t{blockIdx.x} * kWindowsPerThread + turn) * kThreads + threadIdx.x;
}

// Negative if the entry is skipped.
DEVICE int64_t slot_of(const Transfer& transfer, int64_t entry) {
  if (!transfer.slots.data) return entry;
  const int64_t slot = transfer.slots.at(entry);
  return slot < transfer.slot_count ? slot : -1;
}

// `source_of(slot)` gives the start of an entry's source.
template <class SourceOf>
DEVICE void copy(const Transfer& transfer, SourceOf source_of) {
  Move moves[kWindowsPerThread];
  UNROLL
  for (int turn = 0; turn < kWindowsPerThread; ++turn) {
    if (own_window(turn) >= transfer.window_count) break;
    const Place place = transfer.place_of(own_window(turn));
    const int64_t slot = slot_of(transfer, place.entry);
    if (slot < 0) continue;
    moves[turn].load(transfer.target + place.entry * transfer.target_stride + place.target_offset,
                     source_of(slot) + place.source_offset, transfer.run_bytes, place.window);
  }
  UNROLL
  for (const Move& move : moves) move.store();
}

DEVICE void run(const Transfer& transfer) {
  copy(transfer, [&](int64_t slot) { return transfer.source + slot * transfer.source_stride; });
}

DEVICE void run(const Fragments& fragments) {
  copy(fragments.transfer, [&](int64_t slot) { return fragments.sources[slot]; });
}

DEVICE Chunk repeated(const char* element, int bytes) {
  if (bytes == kWindowBytes) return *reinterpret_cast<const Chunk*>(element);
  uint2 pair;
  if (bytes == 8) {
    pair = *reinterpret_cast<const uint2*>(element);
  } else {
    pair.x = pair.y = bytes == 4   ? *reinterpret_cast<const uint32_t*>(element)
                      : bytes == 2 ? *reinterpret_cast<const uint16_t*>(element) * 0x00010001u
                                   : *reinterpret_cast<const uint8_t*>(element) * 0x01010101u;
  }
  return {{pair.x, pair.y, pair.x, pair.y}};
}

// Elements are aligned, so each byte of a window takes the byte of `value` at the same place. Only elements
// of up to 8 bytes can leave part of a window.
DEVICE void fill_window(char* target, int bytes, const Chunk& value) {
  if (bytes == kWindowBytes) {
    *reinterpret_cast<Chunk*>(target) = value;
    return;
  }
  const bool in_words = (uintptr_t(target) | bytes) % kWordBytes == 0;
  NO_UNROLL
  for (const char* end = target + bytes; target < end; target += in_words ? kWordBytes : 1) {
    const uint32_t word = uintptr_t(target) & kWordBytes ? value.words[1] : value.words[0];
    if (in_words) {
      *reinterpret_cast<uint32_t*>(target) = word;
    } else {
      *target = char(word >> 8 * (uintptr_t(target) % kWordBytes));
    }
  }
}

DEVICE void run(const Fill& fill) {
  const Transfer& transfer = fill.transfer;
  UNROLL
  for (int turn = 0; turn < kWindowsPerThread; ++turn) {
    if (own_window(turn) >= transfer.window_count) break;
    const Place place = transfer.place_of(own_window(turn));
    const Chunk value =
        transfer.source ? repeated(transfer.source + place.entry * transfer.source_stride, fill.element_bytes)
                        : fill.value;
    const int64_t slot = slot_of(transfer, place.entry);
    if (slot < 0) continue;
    char* run_target = transfer.target + slot * transfer.target_stride + place.target_offset;
    const Window window = Window::of(uintptr_t(run_target), transfer.run_bytes, place.window);
    fill_window(run_target + window.offset, window.bytes, value);
  }
}

}  // namespace attngen::buffers
