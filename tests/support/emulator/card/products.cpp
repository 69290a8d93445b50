#include "products.h"

#include <cstring>

#include "../kernel/numbers.h"
#include "copies.h"
#include "memory.h"
#include "warps.h"

namespace emulator {
namespace {

constexpr int kRows = 16, kSliceBytes = 32, kMostColumns = 256, kWarpgroupWarps = 4;
constexpr uint32_t kUnready = 0x7fffdead;  // a NaN, which an accumulator holds until the wait

// The bytes of one slice of the inner dimension, for a row of A or a column of B.
using Slice = unsigned char[kSliceBytes];

// Adds A Bᵀ to `d`, which has register i of lane l at [i][l].
void multiply(Format format, const Slice* a, const Slice* b, int columns, float sign, uint32_t (*d)[kLanes]) {
  const int bytes = bits_of(format) / 8, depth = kSliceBytes / bytes;
  const auto value = [&](const Slice& slice, int k) {
    return decode(format, bytes == 1 ? slice[k] : reinterpret_cast<const uint16_t*>(slice)[k]);
  };
  float a_by_k[kSliceBytes][kRows];
  for (int k = 0; k < depth; ++k)
    for (int row = 0; row < kRows; ++row) a_by_k[k][row] = sign * value(a[row], k);
  for (int column = 0; column < columns; ++column) {
    float sums[kRows] = {};
    for (int k = 0; k < depth; ++k) {
      const float factor = value(b[column], k);
      for (int row = 0; row < kRows; ++row) sums[row] += a_by_k[k][row] * factor;
    }
    for (int row = 0; row < kRows; ++row) {
      uint32_t& sum = d[column / 8 * 4 + row / 8 * 2 + column % 2][row % 8 * 4 + column % 8 / 2];
      sum = format == Format::s8 ? sum + int(sums[row]) : bits_as<uint32_t>(bits_as<float>(sum) + sums[row]);
    }
  }
}

void place_a(Slice* a, int lane, const Words& registers) {
  for (int i = 0; i < 4; ++i)
    std::memcpy(&a[i % 2 * 8 + lane / 4][i / 2 * 16 + lane % 4 * 4], &registers.at[i], 4);
}

struct Accumulator {
  uint32_t* registers[kLanes];
  int count;
  size_t group;  // of the last wgmma that adds to it
  uint32_t values[kMostColumns / 2][kLanes];
};

struct SharedRead {
  Span span;
  size_t group;
  Site site;
};

// The wgmma that a warp has started and not yet waited for.
struct Running {
  std::vector<Accumulator> accumulators;
  std::vector<SharedRead> reads;
  size_t committed_groups, issued;
  bool has_fence;
};

Running running[kMostWarps];

// Rows of A or columns of B, as a matrix descriptor lays them out.
void read_operand(uint64_t descriptor, bool is_transposed, int first, int count, Slice* slices) {
  const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3fff) * 16; };
  const uint32_t start = field(0), leading = field(16), stride = field(32), swizzle = descriptor >> 62;
  const uint32_t width = swizzle ? 256 >> swizzle : 16;
  if ((!swizzle && is_transposed) || descriptor >> 49 & 7)
    unsupported("wgmma with a base offset, or that transposes without a swizzle");
  Running& own = running[own_warp()];
  const Site site = launch.module->site();
  const auto chunk = [&](uint32_t offset) {
    own.reads.push_back({{swizzled(start + offset, width), 16}, own.committed_groups, site});
    return begin_access(own.reads.back().span, Use::wgmma, 16);
  };
  if (!is_transposed) {
    for (int row = first; row < first + count; ++row)
      for (int byte = 0; byte < kSliceBytes; byte += 16)
        std::memcpy(&slices[row - first][byte],
                    chunk(row / 8 * stride + row % 8 * width + byte / width * leading + byte % width), 16);
    return;
  }
  for (int k = 0; k < 16; ++k) {
    for (int row = first; row < first + count; row += 8) {
      const unsigned char* eight =
          chunk(2 * row / width * leading + 2 * row % width + k / 8 * stride + k % 8 * width);
      for (int i = 0; i < 8; ++i) std::memcpy(&slices[row - first + i][2 * k], eight + 2 * i, 2);
    }
  }
}

struct WgmmaOperands {
  uint32_t* d;
  WgmmaA a;
  uint64_t b;
  bool accumulates;
};

Accumulator& take_accumulator(WgmmaOperands** lanes, int count) {
  Running& own = running[own_warp()];
  for (Accumulator& taken : own.accumulators) {
    if (taken.registers[0] == lanes[0]->d && taken.count == count) return taken;
    if (taken.registers[0] < lanes[0]->d + count && lanes[0]->d < taken.registers[0] + taken.count)
      fail("wgmma of two shapes share an accumulator, with no wait between them");
  }
  if (!own.has_fence) fail("wgmma takes an accumulator with no wgmma_fence before it");
  Accumulator& taken = own.accumulators.emplace_back();
  taken.count = count;
  for (int lane = 0; lane < kLanes; ++lane) {
    uint32_t* registers = taken.registers[lane] = lanes[lane]->d;
    for (int i = 0; i < count; ++i) taken.values[i][lane] = registers[i], registers[i] = kUnready;
  }
  return taken;
}

void give_back(const Accumulator& taken) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < taken.count; ++i) {
      if (taken.registers[lane][i] != kUnready)
        fail("an accumulator was written before the wait for its wgmma");
      taken.registers[lane][i] = taken.values[i][lane];
    }
  }
}

}  // namespace

void reset_products() {
  for (Running& own : running) own = {};
}

void check_products_at_exit() {
  for (int warp = 0; warp < warp_count(); ++warp) {
    if (!running[warp].reads.empty())
      fail("warp %d exits before its wait for a wgmma at %s", warp,
           launch.module->describe(running[warp].reads.back().site).c_str());
    const int next = warp / kWarpgroupWarps * kWarpgroupWarps + (warp + 1) % kWarpgroupWarps;
    if (running[warp].issued != running[next].issued)
      fail("warp %d issued %zu wgmma, but warp %d of its warpgroup %zu", warp, running[warp].issued, next,
           running[next].issued);
  }
}

Words mma(Format format, Words a, Words b, Words c) {
  struct Operands {
    Words a, b, d;
  } own{a, b, c};
  as_whole_warp("mma.sync", own, [&](Operands** lanes) {
    Slice a_rows[kRows], b_columns[8];
    uint32_t d[4][kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      place_a(a_rows, lane, lanes[lane]->a);
      for (int i = 0; i < 2; ++i)
        std::memcpy(&b_columns[lane / 4][i * 16 + lane % 4 * 4], &lanes[lane]->b.at[i], 4);
      for (int i = 0; i < 4; ++i) d[i][lane] = lanes[lane]->d.at[i];
    }
    multiply(format, a_rows, b_columns, 8, 1, d);
    for (int lane = 0; lane < kLanes; ++lane)
      for (int i = 0; i < 4; ++i) lanes[lane]->d.at[i] = d[i][lane];
  });
  return own.d;
}

void wgmma(Format format, int columns, void* d, WgmmaA a, uint64_t b, bool accumulates, Words options) {
  WgmmaOperands own{static_cast<uint32_t*>(d), a, b, accumulates};
  as_whole_warp("wgmma", own, [&](WgmmaOperands** lanes) {
    Slice a_rows[kRows], b_columns[kMostColumns];
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lanes[lane]->a.descriptor != a.descriptor || lanes[lane]->b != b ||
          lanes[lane]->accumulates != accumulates)
        fail("the lanes of a warp give wgmma different descriptors, or disagree on whether it accumulates");
      place_a(a_rows, lane, lanes[lane]->a.registers);
    }
    if (a.is_shared)
      read_operand(a.descriptor, options.at[2], own_warp() % kWarpgroupWarps * kRows, kRows, a_rows);
    read_operand(b, options.at[a.is_shared ? 3 : 2], 0, columns, b_columns);
    Accumulator& taken = take_accumulator(lanes, columns / 2);
    if (!accumulates) std::memset(taken.values, 0, taken.count * sizeof taken.values[0]);
    multiply(format, a_rows, b_columns, columns, options.at[0] == options.at[1] ? 1 : -1, taken.values);
    taken.group = running[own_warp()].committed_groups;
    ++running[own_warp()].issued;
  });
}

void wgmma_fence() {
  as_whole_warp("wgmma.fence", [] { running[own_warp()].has_fence = true; });
}

void wgmma_commit() {
  as_whole_warp("wgmma.commit_group", [] { ++running[own_warp()].committed_groups; });
}

void wgmma_wait(int pending_groups) {
  as_whole_warp("wgmma.wait_group", [&] {
    Running& own = running[own_warp()];
    const auto is_done = [&](size_t group) { return group + pending_groups < own.committed_groups; };
    auto read = own.reads.begin();
    for (; read != own.reads.end() && is_done(read->group); ++read)
      end_access(read->span, Use::wgmma, own_warp(), read->site);
    own.reads.erase(own.reads.begin(), read);
    for (size_t i = own.accumulators.size(); i--;) {
      if (!is_done(own.accumulators[i].group)) continue;
      give_back(own.accumulators[i]);
      own.accumulators.erase(own.accumulators.begin() + i);
      own.has_fence = false;
    }
  });
}

}  // namespace emulator
