// The second stage of a split reduction: it turns the partial states of a line into its result.
#pragma once

#include "block_reduce.cuh"

struct MergeShape {
  i64 lines, splits;
  Scalars scalars;
};

// threadIdx.x picks the line, and threadIdx.y the splits.
template <class Op>
__global__ void merge(const LineTensors<Op> tensors, const MergeShape shape) {
  using Total = typename Op::Total;
  static_assert(sizeof(Total) <= kTotalBytes, "Op::Total is larger than plans allow");
  const i64 line = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const auto* const partials = partial_states(tensors, shape.lines) + line;
  ptx::launch_dependents();
  ptx::await_prior_grid();
  Total total[1];
  if (line < shape.lines) {
    _Pragma("unroll 4") for (i64 split = threadIdx.y; split < shape.splits; split += blockDim.y) {
      total[0] = total[0] + Total(partials[split * shape.lines]);
    }
  }
  sum_columns<false>(total, ptx::shared_memory<Total>());
  if (threadIdx.y == 0 && line < shape.lines) {
    Op::results(tensors)[line] = Op::result(total[0], shape.scalars);
  }
}
