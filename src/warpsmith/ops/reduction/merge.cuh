// The second stage of a split reduction: it turns the partial states of a line into its result.
#pragma once

#include "block_reduce.cuh"
#include "results.cuh"

template <class Op, int kRank>
struct MergeShape {
  Axis<Op> along, across[kRank];
  i64 lines, splits;
  typename Op::Scalars scalars;
};

// threadIdx.x picks the line, and threadIdx.y the splits.
template <class Op, int kRank>
__global__ void merge(const LineTensors<Op> tensors, const MergeShape<Op, kRank> shape) {
  using Total = Either<kSame<typename Op::Total, void>, typename Op::State, typename Op::Total>;
  static_assert(sizeof(Total) <= 2 * STATE_BYTES, "Op::Total is over twice the plan's state_bytes");
  const i64 number = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const Line<Op> line = {tensors, shape.along, shape.scalars, locate(shape.across, number), number};
  const auto* const partials = partial_states(tensors, shape.lines) + number;
  ptx::launch_dependents();
  ptx::await_prior_grid();
  Total total[1] = {};
  if (number < shape.lines) {
    _Pragma("unroll 4") for (i64 split = threadIdx.y; split < shape.splits; split += blockDim.y) {
      total[0] = total[0] + Total(partials[split * shape.lines]);
    }
  }
  sum_columns<false>(total, ptx::shared_memory<Total>());
  if (threadIdx.y == 0 && number < shape.lines) conclude(line, total[0]);
}
