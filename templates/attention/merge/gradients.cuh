// The backward pass of a merge. With each part's share w_i of the weights:
//
//   dO_i = w_i dO    dL_i = w_i (dL + dO · O_i - Σ w_j dO · O_j)
//
// The shares come from the parts' LSEs as they do in the merge, since a large merged one is too coarse.
#pragma once

#include "attention/merge/rows.cuh"

namespace attngen::merge {

// Writes dO_i, and gives all of the row's lanes dO · O_i. The whole warp calls this.
DEVICE float pass_to_part(const BackwardProblem& problem, const Row& row, int tensor, int index,
                          float share) {
  const Result &part = problem.partial[tensor], &of_part = problem.of_partial[tensor];
  float product = 0;
  for (int chunk = row.lane; row.exists && chunk < problem.chunks; chunk += row.lanes) {
    Channels gradient{};
    if (share != 0) {  // or else either may hold anything
      gradient = load(problem.of_merged.format, row.out_in(problem.of_merged), chunk);
      const Channels out = load(part.format, row.out_in(part, index), chunk);
      UNROLL
      for (int i = 0; i < Channels::kCount; ++i) product = fmaf(gradient.values[i], out.values[i], product);
    }
    store(of_part.format, row.out_in(of_part, index), chunk, gradient.times(share));
  }
  for (int distance = 1; distance < row.lanes; distance *= 2)
    product += __shfl_xor_sync(ptx::kAllLanes, product, distance);
  return product;
}

DEVICE void find_gradients(const BackwardProblem& problem) {
  const Row row(problem);
  const auto part_at = [&](int tensor, int index) {
    return softmax_of(problem, problem.partial[tensor], row, index);
  };
  Part merged;
  for_each_part(problem, [&](int tensor, int index) { merged = merged.joined(part_at(tensor, index)); });
  const auto share_of = [&](int tensor, int index) {
    const Part part = part_at(tensor, index);
    return part.is_empty() ? 0.f : part.sum_under(merged.max) / merged.sum;
  };
  const auto grad_lse_of = [&](int tensor, int index) -> float& {
    return number_at(row.softmax_in(problem.of_partial[tensor], index));
  };

  // Each product waits in the place of its dL_i until their mean is known.
  const bool writes_lses = row.exists && row.lane == 0;
  float mean = 0;
  for_each_part(problem, [&](int tensor, int index) {
    const float share = share_of(tensor, index), product = pass_to_part(problem, row, tensor, index, share);
    mean = fmaf(share, product, mean);
    if (writes_lses) grad_lse_of(tensor, index) = product;
  });
  if (!writes_lses) return;
  const float grad_lse = problem.of_merged.softmax.data ? number_at(row.softmax_in(problem.of_merged)) : 0.f;
  for_each_part(problem, [&](int tensor, int index) {
    const float share = share_of(tensor, index);
    float& gradient = grad_lse_of(tensor, index);
    gradient = share == 0 ? 0.f : share * (gradient - mean + grad_lse);
  });
}

}  // namespace attngen::merge
