// The index arithmetic of top-k and the gapped product, for tests on the host.
#include "indexer/gapped_gemm/hopper_params.h"
#include "indexer/topk/problem.h"

using namespace attngen;

extern "C" void split(int columns, int length, int most_blocks, int* answer) {
  const topk::Split split = topk::Split::of(columns, most_blocks);
  answer[0] = split.blocks.value, answer[1] = split.share.value, answer[2] = split.blocks_at_work(length);
  answer[3] = split.threads();
}

extern "C" void range(int32_t start, int32_t end, int columns, bool compressed, int* answer) {
  topk::Scores problem{};
  problem.starts = &start, problem.ends = &end, problem.columns = columns, problem.compressed = compressed;
  const topk::Range range = problem.range_of(0);
  answer[0] = range.first_key, answer[1] = range.first_column, answer[2] = range.length;
}

extern "C" int slot(const int32_t* table, int width, int page_size, int sequence, int token) {
  return topk::Pages{{table, 0}, nullptr, {}, Divisor::of(page_size), 1, width}.slot(sequence, token);
}

extern "C" int place(int left, int gap, int right, int column) {
  return gapped_gemm::Heads{Divisor::of(left + right), right, gap}.place(column);
}

// Counts the visits to each tile, and returns how many tiles the longest walk has.
extern "C" int walk(int rows, int columns, int blocks, int* visits) {
  using namespace gapped_gemm::hopper;
  const Walks walks = Walks::of(rows, columns, blocks);
  for (int walk = 0; walk < walks.count(); ++walk) {
    for (int tile = walks.first_tile(walk); tile < walks.tiles_across; tile += walks.stride)
      ++visits[walks.first_row(walk) / kTileRows * walks.tiles_across + tile];
  }
  return ceil_div(walks.tiles_across, walks.stride);
}

// Counts the visits to each square, and returns whether pairs of blocks take the product.
extern "C" int squares(int rows, int columns, int depth, int blocks, int* visits) {
  using namespace gapped_gemm::hopper::paired;
  const Squares squares = Squares::of(rows, columns);
  for (int index = 0; index < squares.count(); ++index)
    ++visits[squares.at<8>(index).row / kSide * squares.across + squares.at<8>(index).column / kSide];
  gapped_gemm::Problem problem{};
  problem.a.rows = rows, problem.b.rows = columns, problem.blocks = ceil_div(depth, gapped_gemm::kBlock);
  return is_faster(problem, blocks);
}
