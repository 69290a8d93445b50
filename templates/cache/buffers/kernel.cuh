// Fills and copies whose shapes the host knows. Windows are numbered through all runs, and dealt out evenly.
#pragma once

#include "cache/buffers/problem.h"
#include "cache/buffers/window_copy.cuh"

namespace attngen::buffers {

DEVICE int64_t own_window(int i) {
  return (int64_t{blockIdx.x} * kWindowsPerThread + i) * kThreads + threadIdx.x;
}

// Negative if the entry is skipped, or bad.
DEVICE int64_t slot_of(const Transfer& transfer, int64_t entry) {
  if (!transfer.slots.data) return entry;
  const int64_t slot = transfer.slots.at(entry);
  return slot < transfer.slot_count ? slot : -1;
}

// Returns whether the entry's slot is bad. Its first window reports that.
DEVICE bool report_slot(const Transfer& transfer, const Place& place) {
  const int64_t slot = transfer.slots.at(place.entry);
  if (slot < transfer.slot_count) return false;
  if (place.window == 0 && place.target_offset == 0)
    transfer.alarm.raise(Demand::buffer_slots, request_of(place.entry), slot);
  return true;
}

// A window that is full of one element.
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

DEVICE void fill_place(const Transfer& transfer, int64_t row, const Place& place, const Chunk& value) {
  char* run_target = transfer.target + row * transfer.target_stride + place.target_offset;
  const Window window = Window::of(uintptr_t(run_target), transfer.run_bytes, place.window);
  fill_window(run_target + window.offset, window.bytes, value);
}

DEVICE void report_repeats(const Fill& fill) {
  const Transfer& transfer = fill.transfer;
  const int entry = ((blockIdx.x - fill.filling_blocks) * kThreads + threadIdx.x) / kWarpLanes;
  if (entry >= fill.compared_slots) return;
  const int64_t slot = slot_of(transfer, entry);
  bool repeats = false;
  NO_UNROLL
  for (int other = threadIdx.x % kWarpLanes; other < fill.compared_slots; other += kWarpLanes)
    repeats |= (transfer.slots.at(other) == slot) & (other != entry);
  if (repeats && slot >= 0) transfer.alarm.raise(Demand::distinct_slots, entry, slot);
}

// target[slots[entry]] = source[entry], or the one value
DEVICE void run(const Fill& fill) {
  if (blockIdx.x >= fill.filling_blocks) return report_repeats(fill);
  const Transfer& transfer = fill.transfer;
  UNROLL
  for (int i = 0; i < kWindowsPerThread; ++i) {
    if (own_window(i) >= transfer.window_count) break;
    const Place place = transfer.place_of(own_window(i));
    const Chunk value =
        transfer.source ? repeated(transfer.source + place.entry * transfer.source_stride, fill.element_bytes)
                        : fill.value;
    const int64_t slot = slot_of(transfer, place.entry);
    if (slot < 0) {
      report_slot(transfer, place);
    } else {
      fill_place(transfer, slot, place, value);
    }
  }
}

// target[entry] = source[slots[entry]], which starts at `source_of(slot)`. Returns whether it may have
// skipped a window.
template <class SourceOf>
DEVICE bool copy_windows(const Transfer& transfer, SourceOf source_of) {
  WindowCopy copies[kWindowsPerThread];
  UNROLL
  for (int i = 0; i < kWindowsPerThread; ++i) {
    if (own_window(i) >= transfer.window_count) break;
    const Place place = transfer.place_of(own_window(i));
    const int64_t slot = slot_of(transfer, place.entry);
    if (slot < 0) continue;
    copies[i].load(transfer.target + place.entry * transfer.target_stride + place.target_offset,
                   source_of(slot) + place.source_offset, transfer.run_bytes, place.window);
  }
  bool has_skipped = false;
  UNROLL
  for (const WindowCopy& copy : copies) copy.store(), has_skipped |= !copy.was_loaded();
  return has_skipped;
}

// A slot past the buffer sets every bit of its entry, which is NaN or -1. Inlined, this would cost the copy
// registers, and with them a block on each multiprocessor.
__device__ __noinline__ inline void fill_skipped_entries(const Transfer& transfer) {
  NO_UNROLL
  for (int i = 0; i < kWindowsPerThread && own_window(i) < transfer.window_count; ++i) {
    const Place place = transfer.place_of(own_window(i));
    if (slot_of(transfer, place.entry) >= 0) continue;
    const bool is_bad = report_slot(transfer, place);
    const uint32_t word = is_bad ? ~0u : 0;
    if (is_bad || transfer.zeroes_skipped)
      fill_place(transfer, place.entry, place, {{word, word, word, word}});
  }
}

DEVICE void run(const Transfer& transfer) {
  if (copy_windows(transfer, [&](int64_t slot) { return transfer.source + slot * transfer.source_stride; }) &&
      transfer.slots.data)
    fill_skipped_entries(transfer);
}

DEVICE void run(const Fragments& fragments) {
  copy_windows(fragments.transfer, [&](int64_t slot) { return fragments.sources[slot]; });
}

}  // namespace attngen::buffers
